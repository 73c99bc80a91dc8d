"""The CUDA handlers, as far as they can be checked without a GPU."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import jaxlib
import pybind11
import pytest

from jax_spec.kernels import native

HERE = Path(__file__).parent
FFI = HERE.parents[1] / "ffi"


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def run_emulated(source, build):
    includes = [
        source,
        HERE / "emulation",
        Path(jaxlib.__path__[0], "include"),
        pybind11.get_include(),
        sysconfig.get_path("include"),
    ]
    flags = "-std=c++20 -w -shared -fPIC -fvisibility=hidden -fsanitize=address,undefined -fno-sanitize-recover -x c++"
    output_of(
        "g++",
        *flags.split(),
        *(f"-I{path}" for path in includes),
        source / "cuda/module.cu",
        "-o",
        build / "_cuda.so",
    )
    environment = os.environ | {
        "LD_PRELOAD": " ".join(
            output_of("g++", f"-print-file-name=lib{name}.so") for name in ("asan", "stdc++")
        ),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONPATH": f"{build}:{HERE / 'emulation'}",
    }
    command = [
        sys.executable,
        "-P",
        "-m",
        "pytest",
        "-qxs",
        "-p",
        "emulated",
        HERE / "test_bookkeeping.py",
    ]
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_handlers_were_built():
    assert set(native.HANDLERS["CUDA"]) == {
        "build_atoms",
        "compact_cache",
        "copy_next_step_ids",
        "transpose_log_probs",
    }


@pytest.mark.emulation
def test_the_kernels_pass_under_emulation(tmp_path):
    result = run_emulated(FFI, tmp_path)
    assert result.returncode == 0, result.stdout


@pytest.mark.emulation
def test_the_emulation_catches_a_write_out_of_bounds(tmp_path):
    source = shutil.copytree(FFI, tmp_path / "ffi")
    atoms = source / "common/atoms.h"
    atoms.write_text(atoms.read_text().replace("k < capacity", "k < capacity + 16"))
    assert "heap-buffer-overflow" in run_emulated(source, tmp_path).stdout
