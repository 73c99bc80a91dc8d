"""Truncation and the Gumbel-max draw."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from jax_spec.kernels.native import kernel
from jax_spec.kernels.noise import gumbel
from jax_spec.pytree import pick

NO_TOKEN = -1
NOT_A_NUMBER = -2

Scores = Float32[Array, "n vocab"]


@kernel(in_place=1)
def truncate(
    scores: Scores,
    live: Bool[Array, " n"],
    temperature: Float32[Array, " n"],
    top_k: Int32[Array, " n"],
    top_p: Float32[Array, " n"],
    min_p: Float32[Array, " n"],
) -> Scores:
    """Rescale the live rows to (score - max) / temperature, then apply min-p, top-k and top-p.

    Dropped tokens get -inf. Top-k keeps every tie of the k-th token, and 0 turns it off. Top-p
    keeps the token that crosses the cut, and breaks ties towards the lower id.
    """
    vocab = scores.shape[1]
    peak = scores.max(-1, keepdims=True)
    z = (scores - peak) / temperature[:, None]
    z = jnp.where(z >= jnp.log(min_p)[:, None], z, -jnp.inf)

    def cut(z: Scores) -> Scores:
        order = jnp.argsort(-z, axis=-1, stable=True)
        ranked = pick(z, order)
        kth = pick(ranked, jnp.where(top_k > 0, top_k, vocab)[:, None] - 1)
        weights = jax.nn.softmax(ranked, where=ranked >= kth)
        inside = (jnp.cumsum(weights, -1) - weights < top_p[:, None]) | (top_p >= 1)[:, None]
        last = (inside & (ranked >= kth)).sum(-1, keepdims=True) - 1
        score, token = pick(ranked, last), pick(order, last)
        return jnp.where((z > score) | ((z == score) & (jnp.arange(vocab) <= token)), z, -jnp.inf)

    z = lax.cond((live & ((top_k > 0) | (top_p < 1))).any(), cut, lambda z: z, z)
    return jnp.where(live[:, None] & jnp.isfinite(peak), z, scores)


@kernel()
def draw(
    scores: Scores, live: Bool[Array, " n"], greedy: Bool[Array, " n"], keys: UInt32[Array, "n 2"]
) -> Int32[Array, " n"]:
    """Sample from softmax(scores), or take its mode.

    A row that is idle or all -inf gives NO_TOKEN, and one with NaN or +inf gives NOT_A_NUMBER.
    """
    noise = gumbel(keys, jnp.arange(scores.shape[1])[None, :])
    tokens = jnp.argmax(scores + jnp.where(greedy[:, None], 0, noise), -1).astype(jnp.int32)
    tokens = jnp.where((scores < jnp.inf).all(-1), tokens, NOT_A_NUMBER)
    return jnp.where(live & (scores != -jnp.inf).any(-1), tokens, NO_TOKEN)
