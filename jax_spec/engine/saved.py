"""What can be made again, and is kept between runs."""

import contextlib
import hashlib
import os
import platform
import tempfile
from pathlib import Path

import jax
import jaxlib

from jax_spec.kernels.native import cpu, modes

MOST_FILES = 200  # of one kind; those that were read longest ago go


def folder(kind: str) -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "jax_spec", kind)


def file_for(kind: str, description: str) -> Path:
    """Named after the description, this machine and this build."""
    machine = platform.node(), jax.devices()[0].device_kind, cpu.instruction_set(), modes()
    build = jax.__version__, jaxlib.__version__, os.path.getsize(str(cpu.__file__))
    return folder(kind) / hashlib.sha256(repr((description, machine, build)).encode()).hexdigest()


def keep(path: Path, content: bytes) -> None:
    """Write the file whole, or where that is not allowed, not at all."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent.parent) as scratch:
            (partial := Path(scratch, path.name)).write_bytes(content)
            partial.replace(path)
        for unused in sorted(path.parent.iterdir(), key=os.path.getatime)[:-MOST_FILES]:
            unused.unlink()
