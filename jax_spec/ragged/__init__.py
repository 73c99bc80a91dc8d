"""Ragged batches, attention atoms and the paged KV cache, after DeepSpeed-FastGen."""

import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_spec.kernels import atoms
from jax_spec.kernels.atoms import Atoms
from jax_spec.kernels.cache import BLOCK
from jax_spec.ragged.batch import Batch, Sequences, pack, pack_chunks
from jax_spec.ragged.budget import split_fuse, worthwhile_drafts
from jax_spec.ragged.cache import AttentionSpec, KVCache, Layout, Plan

__all__ = [
    "BLOCK",
    "Atoms",
    "AttentionSpec",
    "Batch",
    "KVCache",
    "Layout",
    "Plan",
    "Sequences",
    "build_atoms",
    "pack",
    "pack_chunks",
    "split_fuse",
    "worthwhile_drafts",
]


def build_atoms(
    n_tokens: ArrayLike, seen_tokens: ArrayLike, *, q_block: int, kv_block: int, max_atoms: int
) -> Atoms:
    """Cut sequences with `n_tokens[n]` new tokens, after `seen_tokens[n]` cached ones, into atoms.

    If more than `max_atoms` are needed, the first are built and `overflow` is set.
    """
    counts = jnp.asarray(n_tokens, jnp.int32), jnp.asarray(seen_tokens, jnp.int32)
    return atoms.build_atoms(*counts, q_block=q_block, kv_block=kv_block, max_atoms=max_atoms)
