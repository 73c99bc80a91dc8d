"""Placements as JSON files."""

import json
import os
import re
import uuid
from collections.abc import Iterable
from pathlib import Path

from jax_spec.balance.placement import Placement

FORMAT, VERSION = "jax-spec placement", 1


def save(path: str | os.PathLike[str], placements: Iterable[Placement]) -> None:
    """Write a stack or list of layers, whole or not at all. It replaces only a placement file."""
    path, stack = Path(path).resolve(), Placement.stack(placements)
    if path.exists() and not _is_placement(path):
        raise FileExistsError(f"{path} exists and is not a placement file: choose another path")
    record = {
        "format": FORMAT,
        "version": VERSION,
        "experts": stack.experts,
        "slot_expert": stack.slot_expert.tolist(),
    }
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("x") as file:
            print(json.dumps(record), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Placement:
    """Read the stack of layers that `save` wrote."""
    path = Path(path)
    if path.exists() and not _is_placement(path):
        raise ValueError(f"{path} is not a placement file")
    try:
        match json.loads(path.read_bytes()):
            case {"version": version} if version != VERSION:
                raise ValueError(f"it has version {version!r}, and this release reads {VERSION}")
            case {"version": _, "experts": int(experts), "slot_expert": [[[*_], *_], *_] as table}:
                return Placement.of(table, experts)
        raise ValueError("it needs version, experts and slot_expert[layers][ranks][slots_per_rank]")
    except ValueError as error:
        raise ValueError(f"cannot load the placement in {path}: {error}") from error


def _is_placement(path: Path) -> bool:
    """Judge by the head alone, since a mistaken path may name a huge checkpoint."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(rf'\s*{{[^{{]*"format":\s*"{FORMAT}"'.encode(), file.read(256)))
