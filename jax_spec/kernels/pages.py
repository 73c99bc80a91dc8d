"""Host memory on huge pages, which spares the GEMM a TLB miss every 4 KiB."""

import mmap
from typing import TypeVar

import jax
import numpy as np

from jax_spec.kernels.linear import round_up

T = TypeVar("T")

HUGE_PAGE = 2 << 20
ALIGNMENT = 64  # what `device_put` needs in order to borrow memory instead of copying it


def on_huge_pages(arrays: T, device: jax.Device | None = None) -> T:
    """Copy a pytree of arrays into one new mapping, as arrays of a CPU device."""
    leaves, structure = jax.tree.flatten(arrays)
    offsets = np.cumsum([0] + [round_up(leaf.nbytes, ALIGNMENT) for leaf in leaves])
    size = round_up(int(offsets[-1]), HUGE_PAGE)
    mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE
    # Less than one page would round a tiny model up to a large one.
    if hasattr(mmap, "MADV_HUGEPAGE") and size > HUGE_PAGE:
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size)

    def move(leaf: np.ndarray, offset: int) -> jax.Array:
        copy = np.ndarray(leaf.shape, leaf.dtype, memory, start + offset)
        copy[...] = leaf
        return jax.device_put(copy, device)

    return jax.tree.unflatten(structure, map(move, leaves, offsets))
