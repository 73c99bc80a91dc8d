"""Shares out the rows of one pass: Dynamic SplitFuse, then the drafts that pay for themselves."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from jax_spec.pytree import take


def split_fuse(wanted: Int32[Array, " n"], rows: int) -> Int32[Array, " n"]:
    """One row for each sequence that wants any, then the rest in order, while rows last."""
    if len(wanted) > rows:
        raise ValueError(f"{len(wanted)} sequences need at least as many rows, not {rows}")
    first = jnp.clip(wanted, 0, 1)
    more = jnp.maximum(wanted - 1, 0)
    return first + jnp.clip(rows - first.sum() - (jnp.cumsum(more) - more), 0, more)


def worthwhile_drafts(
    probs: Float32[Array, "n drafts"],
    used: Int32[Array, ""],
    seconds: Float32[Array, " passes"],
    rows: int,
) -> Int32[Array, " n"]:
    """How many of its drafts each sequence should verify, for the most tokens per second.

    Each of the `used` rows counts as one token, and `seconds[r]` is the cost of a step of r rows.
    """
    n, drafts = probs.shape
    if not drafts:
        return jnp.zeros(n, jnp.int32)
    falling = lax.cummin(jnp.where(probs > 0, probs, 0), axis=1)
    best, where = lax.top_k(falling.ravel(), min(rows, n * drafts))
    totals = used + jnp.arange(1, len(best) + 1)
    rates = jnp.where(
        (best > 0) & (totals <= rows), (used + jnp.cumsum(best)) / take(seconds, totals), 0
    )
    plain = used / take(seconds, used)
    # The last of equal rates: at a flat cost, even a draft too unlikely to show in the sum stays.
    count = jnp.where(
        (rates >= jnp.maximum(rates.max(), plain)) & (rates > 0), totals - used, 0
    ).max()
    kept = (totals - used <= count) & (where // drafts == jnp.arange(n)[:, None])
    return kept.sum(1, dtype=jnp.int32)
