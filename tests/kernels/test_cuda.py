"""The CUDA handlers, as far as they can be checked without a GPU."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import jaxlib
import pybind11
import pytest

from jax_spec import kernels
from jax_spec.commands import check

HERE = Path(__file__).parent
FFI = HERE.parents[1] / "ffi"

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def execute(*command, **options):
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def output_of(*command, **options):
    result = execute(*command, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout.strip()


@needs_nvcc
def test_floating_point_handlers_are_used_only_when_asked_for():
    def in_use():
        lowered = (
            case.kernel.trace(*case.operands, **case.statics).lower(lowering_platforms=("cuda",))
            for case in cases
        )
        return {name for one in lowered for name in re.findall(r"@jax_spec_(\w+)", one.as_text())}

    cases = list(check.cases())
    bookkeeping = {"build_atoms", "compact_cache", "copy_next_step_ids", "transpose_log_probs"}
    assert in_use() == bookkeeping
    with kernels.experimental():
        assert in_use() == bookkeeping | {"attend", "draw", "log_sum_exp", "top_k", "truncate"}


@needs_nvcc
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_hot_kernels_spill_no_register(architecture, tmp_path):
    source = tmp_path / "hot.cu"
    source.write_text(
        "".join(f'#include "cuda/{name}.h"\n' for name in ("attention", "sampling", "select"))
    )
    flags = f"-std=c++17 -cubin -arch={architecture} -Xptxas -v"
    report = output_of("nvcc", *flags.split(), f"-I{FFI}", source, cwd=tmp_path)
    spills = dict(re.findall(r"properties for (\w+)\s.* (\d+) bytes spill stores", report))
    assert sum("attend_split" in name for name in spills) == 6
    assert any("truncate_rows" in name for name in spills)
    assert {name: size for name, size in spills.items() if size != "0"} == {}


@pytest.fixture(scope="module")
def emulate(tmp_path_factory):
    """Runs pytest in a process whose handlers are the CUDA source, built for the CPU."""
    build = tmp_path_factory.mktemp("emulation")
    includes = [
        FFI,
        HERE / "emulation",
        Path(jaxlib.__path__[0], "include"),
        pybind11.get_include(),
        sysconfig.get_path("include"),
    ]
    flags = "-std=c++20 -w -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -x c++"
    sanitizers = "-fsanitize=address,undefined", "-fno-sanitize-recover"
    output_of(
        "g++",
        *flags.split(),
        *sanitizers,
        *("-include", "cuda_runtime.h"),  # as nvcc does
        *(f"-I{path}" for path in includes),
        FFI / "cuda/module.cu",
        "-o",
        build / "_cuda.so",
    )
    libraries = (output_of("g++", f"-print-file-name=lib{name}.so") for name in ("asan", "stdc++"))
    environment = os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0"
        ":symbolize=0",
        "PYTHONPATH": os.pathsep.join(map(str, [build, HERE / "emulation", *sys.path])),
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "--xla_backend_optimization_level=0",
    }

    def run(*arguments, **variables):
        command = sys.executable, "-P", "-m", "pytest", "-qxs", "-p", "emulated", *arguments
        return execute(*command, env=environment | variables, cwd=HERE)

    return run


@pytest.mark.emulation
def test_the_kernels_pass_under_emulation(emulate):
    result = emulate("test_bookkeeping.py", "test_experimental.py")
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


@pytest.mark.emulation
def test_the_emulation_catches_a_write_out_of_bounds(emulate):
    report = emulate("emulation/overrun.py").stdout
    assert "heap-buffer-overflow" in report
    assert "WRITE of size 4" in report


@pytest.mark.emulation
def test_the_emulation_catches_a_missing_barrier(emulate):
    source = FFI / "cuda/attention.h"
    line = source.read_text().partition("__syncthreads();  // the tile is spent")[0].count("\n") + 1
    test = "test_experimental.py::test_attention_without_a_split"
    report = emulate(test, WITHOUT_BARRIER=f"{source}:{line}").stdout
    assert "1 failed" in report
    assert "assert False" in report
