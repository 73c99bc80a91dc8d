"""Turns what several sources say of a node's children into one probability per token."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from jax_spec.drafters.interface import Context
from jax_spec.pytree import take
from jax_spec.tree import Candidates

AGREEMENT = 3.0


def _alike(tokens: Int32[Array, "... k"]) -> Bool[Array, "... k k"]:
    """For the first place of each token, all its places."""
    same = (tokens[..., None] == tokens[..., None, :]) & (tokens >= 0)[..., None]
    return same & ~jnp.tril(same, -1).any(-1, keepdims=True)


def add_up(
    tokens: Int32[Array, "... k"], weights: Float32[Array, "... k"]
) -> Float32[Array, "... k"]:
    """Each token's total at its first place, and 0 at its others."""
    return jnp.where(_alike(tokens), weights[..., None, :], 0).sum(-1)


def from_odds(found: Candidates) -> Candidates:
    """Reads `probs` as odds against none of the tokens being right. Those for one token add up."""
    odds, places = add_up(found.tokens, found.probs), _alike(found.tokens)
    sources = jnp.bitwise_or.reduce(jnp.where(places, found.sources[..., None, :], 0), axis=-1)
    return replace(found, probs=odds / (1 + odds.sum(-1, keepdims=True)), sources=sources)


def merge(a: Candidates, b: Candidates) -> Candidates:
    """Pool two sources that each name a token once. Agreement between them counts extra."""

    def odds(found: Candidates) -> Array:
        probs = jnp.where(found.tokens >= 0, found.probs, 0)
        return probs / jnp.maximum(1 - probs.sum(-1, keepdims=True), 1e-3)

    support = jnp.where(a.tokens[..., None] == b.tokens[..., None, :], odds(b)[..., None, :], 0)
    backed = replace(a, probs=odds(a) * (1 + AGREEMENT * support.sum(-1)))
    return from_odds(backed.beside(replace(b, probs=odds(b))))


def anticipate(
    context: Context,
    level: Int32[Array, ""],
    tokens: Int32[Array, "n width k"],
    probs: Float32[Array, "n width k"],
    sharpness: float,
) -> Float32[Array, "n width k"]:
    """The chance that the target picks each token, if `probs` estimates its distribution.

    The target takes the argmax of its logits plus noise that we know. What we do not know is our
    own error, and `sharpness` says how small that is.
    """
    settings = take(context.decode.settings, context.slots)
    temperature = jnp.where(settings.greedy, 0, settings.temperature)[:, None, None]
    noise = context.noise(level, tokens) * temperature
    known = jnp.where(tokens >= 0, probs, 0)
    scores = sharpness * (jnp.log(known) + noise)
    # The tokens that are not listed compete as one: each is at most as likely as the last listed.
    rest = jnp.maximum(1 - known.sum(-1, keepdims=True), 1e-6)
    each = jnp.minimum(rest, known.min(-1, keepdims=True, where=known > 0, initial=1))
    heat = jnp.maximum(temperature, 1 / sharpness)
    unlisted = sharpness * (jnp.log(each) + heat * jnp.log(rest / each))
    return jax.nn.softmax(jnp.concatenate([scores, unlisted], -1))[..., :-1]
