"""Measures the CPU's two limits: how fast it streams memory, and how fast it multiplies."""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, UInt32

from jax_spec.kernels import native
from jax_spec.kernels.pages import on_huge_pages


@native.kernel()
def read_memory(words: UInt32[Array, "rows words"], *, streams: int) -> UInt32[Array, " rows"]:
    """Sum each row, reading it as `streams` interleaved pieces of whole cache lines."""
    return words.sum(1)


@native.kernel()
def multiply_registers(
    weights: Float[Array, " tasks"], *, repeats: int
) -> Float32[Array, " tasks"]:
    """Multiply by `repeats`, a multiple of 768, the slow way: with that many multiply-adds."""
    return weights.astype(jnp.float32) * repeats


def best_seconds(run: Callable[[], object], repeat: int = 5) -> float:
    """The shortest of several runs, after one that warms up."""
    return min(timeit.repeat(lambda: jax.block_until_ready(run()), number=1, repeat=repeat + 1)[1:])


def memory_bandwidth() -> float:
    """Bytes per second that all threads read from 2 GiB of huge pages, at their best."""
    words: Any = on_huge_pages(np.broadcast_to(np.uint32(1), (512, 2**20)))
    reads = (functools.partial(read_memory, words, streams=count) for count in (1, 2, 4))
    return words.nbytes / min(map(best_seconds, reads))


def peak_flops(dtype: DTypeLike) -> float:
    """Operations per second of all threads, with the instruction that the GEMM uses for `dtype`."""
    weights, repeats = jnp.ones(16 * native.cpu.thread_count(), dtype), 768 * 2**19
    seconds = best_seconds(lambda: multiply_registers(weights, repeats=repeats))
    return 2 * len(weights) * repeats / seconds
