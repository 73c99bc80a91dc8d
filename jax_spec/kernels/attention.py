"""Paged tree attention over atoms."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from jax_spec.kernels.cache import BLOCK, Keys, Values, check_pages
from jax_spec.kernels.linear import contract, pad_last, soft_cap
from jax_spec.kernels.native import kernel
from jax_spec.pytree import only, pick, put, take

BLOCKS_PER_TRIP = 8


def mask_bits(masks: Int32[Array, "... words"]) -> Int32[Array, "... bits"]:
    """Unpack masks: bit j is bit j % 32 of word j // 32."""
    return (masks[..., None] >> jnp.arange(32) & 1).reshape(*masks.shape[:-1], -1)


@kernel()
def attend(
    queries: Float32[Array, "rows queries"],
    keys: Keys,
    values: Values,
    tables: Int32[Array, "n table"],
    seq: Int32[Array, " atoms"],
    q_start: Int32[Array, " atoms"],
    q_len: Int32[Array, " atoms"],
    total_extent: Int32[Array, " atoms"],
    prefix: Int32[Array, " rows"],
    masks: Int32[Array, "rows words"],
    layer: Int32[Array, ""],
    *,
    q_heads: int,
    q_block: int,
    scale: float,
    cap: float = 0.0,
    window: int = 0,
) -> Float32[Array, "rows queries"]:
    """Each row attends to `prefix` cache rows, and to row `prefix + j` for each bit j of its mask.

    A `window` keeps that many of the last of them. Rows in no atom are left unspecified.
    """
    head_size, kv_heads, atoms = queries.shape[1] // q_heads, values.shape[2], len(seq)
    check_pages(keys, values, q_heads, head_size)
    rows = only(jnp.arange(q_block) < q_len[:, None], q_start[:, None] + jnp.arange(q_block))
    q = pad_last(take(queries, rows).reshape(atoms, q_block, kv_heads, -1, head_size))
    prefix, bits = take(prefix, rows)[..., None], mask_bits(take(masks, rows))
    ranks, tables = jnp.cumsum(bits, -1), take(tables, seq)
    span = BLOCKS_PER_TRIP * BLOCK

    def visit(trip: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = carry
        entries = trip * BLOCKS_PER_TRIP + jnp.arange(BLOCKS_PER_TRIP)
        blocks = jnp.maximum(pick(tables, jnp.tile(entries, (atoms, 1))), 0)
        k = keys[layer, blocks].swapaxes(2, 3).reshape(atoms, span, kv_heads, -1)
        v = values[layer, blocks].swapaxes(2, 3).reshape(k.shape)
        cache_rows = trip * span + jnp.arange(span)
        written = cache_rows < total_extent[:, None]

        bit = cache_rows - prefix
        clipped = jnp.clip(bit, 0, bits.shape[-1] - 1)
        picked = (bit == clipped) & (jnp.take_along_axis(bits, clipped, -1) == 1)
        visible = ((bit < 0) | picked) & written[:, None]
        if window:
            rank = jnp.where(bit < 0, bit + 1, jnp.take_along_axis(ranks, clipped, -1))
            visible &= ranks[..., -1:] - rank < window

        scores = soft_cap(contract("aqhgd,akhd->aqhgk", q, k) * scale, cap)
        scores = jnp.where(visible[:, :, None, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        v = jnp.where(written[..., None, None], v, 0)  # stale cells may hold NaN
        mixed = mixed * fade + contract("aqhgk,akhd->aqhgd", weights, v)
        return new_peak, total * fade + weights.sum(-1, keepdims=True), mixed

    zero = jnp.zeros_like(q[..., :1])
    start = zero + jnp.finfo(jnp.float32).min, zero, jnp.zeros_like(q)
    trips = -(-jnp.minimum(total_extent.max(), tables.shape[1] * BLOCK) // span)
    _, total, mixed = lax.fori_loop(0, trips, visit, start)
    results = (mixed / total)[..., :head_size].reshape(atoms, q_block, -1)
    return put(jnp.zeros_like(queries), rows, results)
