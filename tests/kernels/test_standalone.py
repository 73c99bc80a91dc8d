"""The CPU handlers without XLA: fuzzed under sanitizers, and built for Arm under an emulator.

Each instruction set takes minutes to build like this, so the tests marked `thorough` run only
with `pytest -m thorough`. `FUZZ_SECONDS` says how long each fuzzer runs.
"""

import inspect
import os
import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_spec import kernels
from jax_spec.commands import check
from jax_spec.kernels import linear, native
from jax_spec.models.linear import Dense

HERE = Path(__file__).parent
FFI = HERE.parents[1] / "ffi"
SECONDS = os.environ.get("FUZZ_SECONDS", "5")
MEMORY = (
    "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover -D_GLIBCXX_ASSERTIONS"
)
CROSS_COMPILER = "aarch64-linux-gnu-g++"


def further_cases(rng):
    """Other dtypes, odd sizes, and enough work for several threads."""
    yield check.attention_case(rng, [(600, 1, 9)], jnp.float16, (3, 1, 24), window=300)
    yield check.attention_case(rng, [(3, 9, 0)] * 5, jnp.float32, (4, 4, 16), cap=2.0)
    for dtype, pack in (
        (jnp.float32, Dense.quantized),
        (jnp.float16, Dense.packed),
        (jnp.bfloat16, Dense.packed),
    ):
        weight = pack(Dense(rng.normal(0, 0.2, (150, 37)).astype(dtype), None, linear.Gate.SILU))
        matrix, x = (weight.panels, weight.units, None), rng.standard_normal((29, 37), np.float32)
        statics = {"features": 75, "gate": linear.Gate.SILU}
        yield check.Case(linear.linear, (x, *matrix, None, None, np.int32(29)), statics, 1e-3)
        yield check.Case(linear.embed, (*matrix, np.int32([0, 149]), np.int32(2)), {"features": 37})


def buffers_of(case):
    """Operands, static options and results, as XLA would hand them over."""
    bound = inspect.signature(case.kernel).bind(*case.operands, **case.statics)
    bound.apply_defaults()
    operands = [np.asarray(np.uint8(0) if x is None else x) for x in bound.args]
    statics = [
        native._scalar(x, bound.signature.parameters[key]) for key, x in bound.kwargs.items()
    ]
    results = [np.zeros_like(x) for x in jax.tree.leaves(case())]
    for i, (operand, result) in enumerate(zip(operands, results, strict=False)):
        if (operand.shape, operand.dtype) == (result.shape, result.dtype):  # it may be in place
            results[i] = operand
    return operands, statics, results


@pytest.fixture(scope="module")
def cases():
    return [*check.cases(), *further_cases(np.random.default_rng(0))]


@pytest.fixture(scope="module")
def recorded(cases, tmp_path_factory):
    with (path := tmp_path_factory.mktemp("calls") / "calls").open("wb") as file:
        for case in cases:
            groups = buffers_of(case)
            file.write(" ".join(map(str, [case.kernel.__name__, *map(len, groups), ""])).encode())
            for x in (x for group in groups for x in group):
                header = " ".join(map(str, [x.dtype.name, x.nbytes, x.ndim, *x.shape]))
                file.write(f"{header}\n".encode() + x.tobytes())
    return path


def build(folder, isa, flags, compiler="g++"):
    sources = HERE / "standalone/harness.cc", FFI / "cpu/pool.cc", FFI / f"cpu/isa_{isa}.cc"
    flags += f" -std=c++20 -ffp-contract=off -Wno-psabi -pthread -DINSTRUCTION_SET={isa}"
    program = folder / "harness"
    subprocess.run([compiler, *flags.split(), f"-I{FFI}", *sources, "-o", program], check=True)
    return program


def fuzz(program, recorded, threads):
    environment = os.environ | {"JAX_SPEC_THREADS": threads, "TSAN_OPTIONS": "halt_on_error=1"}
    environment["ASAN_OPTIONS"] = "detect_leaks=0"  # the pool lives as long as the process
    result = subprocess.run(
        [program, recorded, SECONDS], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[:4000]
    print(result.stdout)
    made, _, refused, _ = result.stdout.split()
    assert int(made) > 10 * int(refused)


def sets_with(quick):
    marks = {
        name: () if name == quick else pytest.mark.thorough for name in kernels.instruction_sets()
    }
    return [pytest.param(name, marks=mark) for name, mark in marks.items()]


@pytest.mark.parametrize("instruction_set", sets_with(quick="portable"))
def test_no_operand_value_leads_out_of_bounds(instruction_set, recorded, tmp_path):
    fuzz(build(tmp_path, instruction_set, f"-O0 {MEMORY}"), recorded, threads="2")


@pytest.mark.thorough
def test_the_threads_do_not_race(recorded, tmp_path):
    # Operands as recorded: rows that a caller points at one cache cell would of course collide.
    program = build(tmp_path, "portable", "-O1 -g -fsanitize=thread")
    for threads in "2", "5":
        environment = os.environ | {"JAX_SPEC_THREADS": threads}
        for _ in range(50):
            result = subprocess.run([program, recorded], env=environment, capture_output=True)
            assert result.returncode == 0, result.stderr.decode()


@pytest.mark.thorough
@pytest.mark.skipif(
    not (shutil.which(CROSS_COMPILER) and shutil.which("qemu-aarch64")),
    reason="needs qemu-user and g++ for aarch64",
)
def test_the_arm_build_agrees_with_the_definitions(cases, recorded, tmp_path):
    program = build(tmp_path, "portable", "-O3 -Wall -Wextra -Werror -static", CROSS_COMPILER)
    output = bytearray(subprocess.check_output(["qemu-aarch64", program, recorded]))

    def next_result(like):
        result = np.frombuffer(output[: like.nbytes], like.dtype).reshape(like.shape)
        del output[: like.nbytes]
        return result

    for case in cases:
        assert case.agrees(jax.tree.map(next_result, case())), case.kernel.__name__
    assert not output
