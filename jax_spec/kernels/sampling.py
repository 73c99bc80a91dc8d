"""Truncation and the Gumbel-max draw."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from jax_spec.kernels.native import kernel
from jax_spec.kernels.noise import gumbel

NO_TOKEN = -1
NOT_A_NUMBER = -2

Scores = Float32[Array, "n vocab"]


@jax.jit
def _cutoff(z: Scores, weights: Scores, target: Float32[Array, " n"]) -> Float32[Array, "n 1"]:
    """The score, at most 0, at which the weight of the best tokens reaches `target`, or else NaN.

    The bits of |z| are in the order of its values, and each pass over the row settles three.
    """
    distances = lax.bitcast_convert_type(jnp.abs(z), jnp.uint32)

    def settle(i: Array, found: UInt32[Array, "n 1"]) -> UInt32[Array, "n 1"]:
        step = jnp.uint32(1) << jnp.maximum(28 - 3 * i, 0).astype(jnp.uint32)
        nearer = [jnp.where(distances < found + j * step, weights, 0) for j in range(1, 8)]
        masses = lax.reduce(nearer, [0.0] * 7, lambda a, b: list(map(lax.add, a, b)), [1])
        short = (jnp.stack(masses, 1) < target[:, None]).sum(1, keepdims=True, dtype=jnp.uint32)
        return jnp.minimum(found + short * step, 0x7FFFFFFF)

    found = lax.fori_loop(0, 11, settle, jnp.zeros_like(distances[:, :1]), unroll=True)
    return -lax.bitcast_convert_type(found, jnp.float32)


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
    peak = scores.max(-1, keepdims=True)
    z = (scores - peak) / temperature[:, None]
    z = jnp.where(z >= jnp.log(min_p)[:, None], z, -jnp.inf)

    def keep_top_k(z: Scores) -> Scores:
        count = jnp.where(top_k > 0, top_k, jnp.inf)
        return jnp.where(z < _cutoff(z, jnp.ones_like(z), count), -jnp.inf, z)

    def keep_top_p(z: Scores) -> Scores:
        weights = jnp.exp(z)
        mass = jnp.where(top_p < 1, top_p * weights.sum(-1), jnp.inf)
        cutoff = _cutoff(z, weights, mass)
        missing = mass[:, None] - weights.sum(-1, where=z > cutoff, keepdims=True)
        ties = jnp.cumsum(z == cutoff, -1) - 1
        spare = (z == cutoff) & (ties > 0) & (ties * weights >= missing)
        return jnp.where((z < cutoff) | spare, -jnp.inf, z)

    z = lax.cond((live & (top_k > 0)).any(), keep_top_k, lambda z: z, z)
    z = lax.cond((live & (top_p < 1)).any(), keep_top_p, lambda z: z, z)
    sound = (scores < jnp.inf).all(-1, keepdims=True) & (peak > -jnp.inf)
    return jnp.where(live[:, None] & sound, z, scores)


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
