"""Attention atoms: a ragged batch cut into units of work."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jax_spec.kernels.native import kernel
from jax_spec.pytree import pytree


@pytree
class Atoms:
    """Up to `q_block` consecutive new tokens of one sequence each. Past `count`, all is 0."""

    seq: Int32[Array, " atoms"]
    q_start: Int32[Array, " atoms"]  # first row in the flat batch
    q_len: Int32[Array, " atoms"]
    kv_blocks: Int32[Array, " atoms"]  # blocks that hold `total_extent` keys
    total_extent: Int32[Array, " atoms"]  # cache rows up to and including the atom's last
    global_q: Int32[Array, " atoms"]  # cache row of the atom's first token
    count: Int32[Array, ""]
    overflow: Bool[Array, ""]  # more were needed than fit, and those are missing


def unroll(
    counts: Int32[Array, " n"], size: int
) -> tuple[Int32[Array, " size"], Int32[Array, " size"]]:
    """Lay `counts[i]` items of each owner i end to end: their owners, or -1, and offsets."""
    ends, items = jnp.cumsum(counts), jnp.arange(size, dtype=jnp.int32)
    earlier = ends[None, :] <= items[:, None]
    owner = earlier.sum(1, dtype=jnp.int32)
    offset = items - jnp.where(earlier, counts[None, :], 0).sum(1, dtype=jnp.int32)
    return jnp.where(owner < len(counts), owner, -1), offset


@kernel()
def build_atoms(
    n_tokens: Int32[Array, " n"],
    seen_tokens: Int32[Array, " n"],
    *,
    q_block: int,
    kv_block: int,
    max_atoms: int,
) -> Atoms:
    """Cut sequences with `n_tokens` new tokens, after `seen_tokens` cached ones, into atoms."""
    if min(q_block, kv_block, max_atoms) < 1:
        raise ValueError("q_block, kv_block and max_atoms must be positive")
    n_tokens, seen_tokens = jnp.append(jnp.maximum(n_tokens, 0), 0), jnp.append(seen_tokens, 0)
    per_sequence = -(-n_tokens // q_block)
    seq, index = unroll(per_sequence, max_atoms)
    done = index * q_block
    q_start = (jnp.cumsum(n_tokens) - n_tokens)[seq] + done
    q_len = jnp.minimum(q_block, n_tokens[seq] - done)
    global_q = seen_tokens[seq] + done
    extent = global_q + q_len
    fields = seq, q_start, q_len, -(-extent // kv_block), extent, global_q
    needed = per_sequence.sum(dtype=jnp.int32)
    return Atoms(
        *(jnp.where(seq >= 0, field, 0) for field in fields),
        count=jnp.minimum(needed, max_atoms),
        overflow=needed > max_atoms,
    )  # type: ignore[misc]
