"""How much memory the weights and the cache may take."""

import math
import os
from pathlib import Path

import jax
import jax.numpy as jnp

from jax_spec.drafters import Drafter, Sizes
from jax_spec.kernels.cache import page_shapes
from jax_spec.models import Config
from jax_spec.models.tensors import expert_parameter_count, parameter_count
from jax_spec.pytree import nbytes
from jax_spec.ragged import BLOCK, Layout
from jax_spec.verify import Rule

_CONTAINER_CAP = Path("/sys/fs/cgroup/memory.max")
IDLE_CACHE_BYTES = 256 << 20  # of prefixes that are kept even when requests never needed so much


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def free_bytes() -> int:
    """What the device has left; for a CPU, its whole memory, or its container's."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    cap = _CONTAINER_CAP.read_text().strip() if _CONTAINER_CAP.exists() else "max"
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return whole if cap == "max" else min(whole, int(cap))


def model_bytes(config: Config) -> int:
    return parameter_count(config) * jnp.dtype(config.dtype).itemsize


def active_weights(config: Config) -> int:
    """How many weights one token uses."""
    asleep = expert_parameter_count(config) * (1 - config.top_k / max(config.experts, 1))
    return parameter_count(config) - int(asleep)


def active_bytes(config: Config) -> int:
    return active_weights(config) * jnp.dtype(config.dtype).itemsize


def block_bytes(config: Config, drafter: Drafter, rule: Rule) -> int:
    """One block of the target's cache, and what the drafter's state grows by with it."""

    def drafter_bytes(blocks: int) -> int:
        sizes = Sizes(Layout(1, BLOCK, blocks), config.vocab_size, 2, rule.reads_children)
        return nbytes(jax.eval_shape(lambda: drafter.init(sizes)))

    numbers = sum(map(math.prod, page_shapes(config.kv_heads, config.head_size, config.dtype)))
    return (
        config.layers * numbers * jnp.dtype(config.dtype).itemsize
        + drafter_bytes(2)
        - drafter_bytes(1)
    )


def cache_blocks(weights: int, per_block: int, usable: int, cache_bytes: int | None) -> int:
    """By default, half of what the weights leave, and never more than the slots can use."""
    free = free_bytes()
    if weights + (cache_bytes or per_block) > free:
        raise ValueError(
            f"the weights need {_gib(weights)} and the cache {_gib(cache_bytes or per_block)}, "
            f"and the device has {_gib(free)}"
        )
    if cache_bytes is not None and cache_bytes < per_block:
        raise ValueError(
            f"cache_bytes is {cache_bytes}, and one block of {BLOCK} tokens needs {per_block}"
        )
    return max(1, min(usable, (cache_bytes or (free - weights) // 2) // per_block))
