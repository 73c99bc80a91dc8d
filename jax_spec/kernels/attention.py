"""Paged tree attention over atoms."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from jax_spec.kernels.cache import BLOCK, Keys, Values, check_pages
from jax_spec.kernels.linear import contract, pad_last, soft_cap
from jax_spec.kernels.native import Scratch, kernel, on_cpu_path
from jax_spec.pytree import only, pick, put, take

SPAN_BLOCKS = 16  # the definition's unit of work is one atom over this many blocks of keys
FEWEST_SPANS = 8
SWEEP_BYTES = 2 << 30  # bounds the definition's temporaries
THREAD_BLOCKS, MOST_SPLITS = 1024, 64  # the CUDA kernel splits the keys to fill a card
LOWEST = float(jnp.finfo(jnp.float32).min)

Sums = tuple[Array, Array, Array]  # of a running softmax: the peak, the total weight, the mix


def mask_bits(masks: Int32[Array, "... words"]) -> Int32[Array, "... bits"]:
    """Unpack masks: bit j is bit j % 32 of word j // 32."""
    return (masks[..., None] >> jnp.arange(32) & 1).reshape(*masks.shape[:-1], -1)


def _visible(
    cache_rows: Int32[Array, "n keys"],
    prefix: Int32[Array, "n q"],
    masks: Int32[Array, "n q words"],
    window: int,
) -> Bool[Array, "n q keys"]:
    bits, bit = mask_bits(masks), cache_rows[:, None] - prefix[..., None]
    clipped = jnp.clip(bit, 0, bits.shape[-1] - 1)
    visible = (bit < 0) | ((bit == clipped) & (jnp.take_along_axis(bits, clipped, -1) == 1))
    if not window:
        return visible
    ranks = jnp.cumsum(bits, -1)
    rank = jnp.where(bit < 0, bit + 1, jnp.take_along_axis(ranks, clipped, -1))
    return visible & (ranks[..., -1:] - rank < window)


def _absorb(
    sums: Sums,
    owns: Bool[Array, "atoms n"],
    scores: Float32[Array, "n q kv_heads group keys"],
    values: Array,
) -> Sums:
    """Add spans to their atoms' sums. A scatter would add them in another order on each run."""
    (peak, total, mixed), owned = sums, owns[..., None, None, None]
    new_peak = jnp.maximum(peak, jnp.where(owned, scores.max(-1), LOWEST).max(1))
    weights, fade = jnp.exp(scores - new_peak[owns.argmax(0), ..., None]), jnp.exp(peak - new_peak)
    parts = contract("nqhgk,nkhd->nqhgd", weights, values)
    # A NaN goes by way of the total, since in the product it would reach every atom.
    sound = jnp.isfinite(parts)
    totals = jnp.where(owned, jnp.where(sound.all(-1), weights.sum(-1), jnp.nan), 0).sum(1)
    parts = contract("an,nqhgd->aqhgd", owns, jnp.where(sound, parts, 0))
    return new_peak, total * fade + totals, mixed * fade[..., None] + parts


def _cover(
    sweep: Callable[[int, Array | None, Array], Array],
    y: Array,
    spans: Array,
    most: int,
    at_once: int,
) -> Array:
    """Call `sweep(size, trips, y)` so that `size * trips` covers `spans`, which is at most `most`.

    A loop would stall an accelerator's host, so there the least size that will do runs once, with
    `trips` None. Only work that cannot fit in memory at once gets a loop.
    """
    if on_cpu_path():
        return sweep(FEWEST_SPANS, -(-spans // FEWEST_SPANS), y)
    largest = max(1, min(most, at_once))
    sizes = [size for k in range(8) if 2 * (size := FEWEST_SPANS * 4**k) <= largest] + [largest]
    branches: list[Callable[[Array], Array]] = [lambda y: y]
    branches += [functools.partial(sweep, size, None) for size in sizes]
    if most > largest:
        branches.append(functools.partial(sweep, largest, -(-spans // largest)))
    return lax.switch((spans > jnp.array([0, *sizes])).sum(), branches, y)


def _splits(
    queries: Array, values: Values, tables: Array, seq: Array, q_heads: int, scale: float, **_: Any
) -> Scratch | None:
    """For the CUDA kernel: each split's result, and the log of its weight."""
    rows, size = len(queries), queries.shape[1] // q_heads
    fits = size in (64, 128, 256) and values.dtype in (jnp.bfloat16, jnp.float16) and scale > 0
    if not (fits and rows and values.size and tables.size and seq.size):
        return None
    wanted = -(-THREAD_BLOCKS // (len(seq) * values.shape[2]))
    shape = min(wanted, MOST_SPLITS, -(-tables.shape[1] * BLOCK // 64)), rows, q_heads
    return [jax.ShapeDtypeStruct(s, jnp.float32) for s in ((*shape, size), shape)]


@kernel(scratch=_splits)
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
    head_size, (kv_heads, _, width) = queries.shape[1] // q_heads, values.shape[2:]
    check_pages(keys, values, q_heads, head_size)
    heads = pad_last(queries.reshape(len(queries), kv_heads, -1, head_size))
    span_blocks = min(SPAN_BLOCKS, tables.shape[1])
    span, extent = span_blocks * BLOCK, jnp.clip(total_extent, 0, tables.shape[1] * BLOCK)

    def attend_atoms(y: Array, wanted: Bool[Array, " atoms"], height: int) -> Array:
        """Lays these atoms' spans end to end, so that the cost follows the sum of their lengths."""
        offsets = jnp.arange(height)
        rows = only(wanted[:, None] & (offsets < q_len[:, None]), q_start[:, None] + offsets)
        oldest = jnp.where(rows >= 0, take(prefix, rows), extent[:, None]).min(1) - window
        first = jnp.maximum(oldest, 0) // span if window else jnp.zeros_like(seq)
        counts = jnp.where(wanted, jnp.maximum(-(-extent // span) - first, 0), 0)
        ends = jnp.cumsum(counts)

        def visit(size: int, trip: Array | int, sums: Sums) -> Sums:
            index = trip * size + jnp.arange(size) - (ends - counts)[:, None]
            owns = (index >= 0) & (index < counts[:, None])
            atom, index = owns.argmax(0), jnp.where(owns, first[:, None] + index, 0).sum(0)[:, None]
            entries = index * span_blocks + jnp.arange(span_blocks)
            blocks = jnp.maximum(pick(take(tables, seq[atom]), entries), 0)
            k, v = (
                pages[layer, blocks].swapaxes(2, 3).reshape(size, span, kv_heads, width)
                for pages in (keys, values)
            )
            cache_rows = index * span + jnp.arange(span)
            written = cache_rows < extent[atom, None]  # stale cells may hold NaN
            q, its_prefix, its_masks = take((heads, prefix, masks), rows[atom])
            visible = _visible(cache_rows, its_prefix, its_masks, window) & written[:, None]
            scores = soft_cap(contract("nqhgd,nkhd->nqhgk", q, k) * scale, cap)
            scores = jnp.where(visible[:, :, None, None], scores, -jnp.inf)
            return _absorb(sums, owns, scores, jnp.where(written[..., None, None], v, 0))

        def sweep(size: int, trips: Array | None, y: Array) -> Array:
            zero = jnp.zeros_like(heads, shape=(*rows.shape, *heads.shape[1:]))
            start = zero[..., 0] + LOWEST, zero[..., 0], zero
            body = functools.partial(visit, size)
            _, total, mixed = (
                body(0, start) if trips is None else lax.fori_loop(0, trips, body, start)
            )
            results = (mixed / total[..., None])[..., :head_size]
            return put(y, rows, results.reshape(*rows.shape, -1))

        copied = 2 * span * kv_heads * width * keys.itemsize
        span_bytes = copied + height * q_heads * (6 * span + 8 * width)  # scores, weights, parts
        most = len(seq) * -(-tables.shape[1] // span_blocks)
        return _cover(sweep, y, ends[-1], most, SWEEP_BYTES // span_bytes)

    y, height = jnp.zeros_like(queries), min(q_block, len(queries))
    if on_cpu_path() or height == 1:
        return attend_atoms(y, q_len > 0, height)
    # Decodes go apart, so that they do not pay for the rows of a full atom.
    return attend_atoms(attend_atoms(y, q_len == 1, 1), q_len > 1, height)
