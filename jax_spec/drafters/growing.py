"""Drafters that are a source of candidates for the one tree builder."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from jax_spec.decode.params import GREEDY_BELOW
from jax_spec.drafters.interface import Context, Drafter
from jax_spec.pytree import take
from jax_spec.tree import Candidates, Choices, Frontier, Tree, grow

RECENT = 8  # tokens of text that each frontier node carries
AGREEMENT = 3.0
HOPELESS = 0.7  # where a row costs this share of a token, even building a tree does not pay


class Growing(Drafter):
    """Define `expand`, and `width`, `fanout` and `depth` as `tree.grow` takes them.

    A width of 0 follows the size of the tree. `choices`, unless None, fixes its shape.
    """

    width: int
    fanout: int
    depth: int
    choices: Choices | None

    @property
    def max_depth(self) -> int:
        return self.depth

    def expand(self, state: Any, context: Context, frontier: Frontier) -> tuple[Any, Candidates]:
        raise NotImplementedError

    def propose(self, state: Any, context: Context) -> tuple[Any, Tree]:
        def nothing(state: Any) -> tuple[Any, Tree]:
            return state, Tree.roots(len(context.slots), context.sizes.tree_size)

        return lax.cond(
            context.floor < HOPELESS, lambda state: self._grow(state, context), nothing, state
        )

    def _grow(self, state: Any, context: Context) -> tuple[Any, Tree]:
        def calibrated(state: Any, frontier: Frontier) -> tuple[Any, Candidates]:
            state, found = self.expand(state, context, frontier)
            return state, context.calibration.correct(found, context.decode, context.slots)

        nodes = context.sizes.tree_size
        width = self.width or max(3, nodes // 4)
        build = functools.partial(
            grow,
            recent=context.decode.recent(context.slots, RECENT),
            wanted=context.ready,
            nodes=nodes,
            depth=max(1, min(self.depth, nodes - 1)),
            width=width,
            fanout=self.fanout,
            floor=context.floor,
        )
        if self.choices is None:
            return build(calibrated, state)
        (state, _), tree = build(
            self.choices.impose(calibrated),
            (state, jnp.zeros((len(context.slots), width), jnp.int32)),
        )
        return state, tree


def merge(a: Candidates, b: Candidates) -> Candidates:
    """Pool two sources' evidence into one candidate per token.

    Each source's probabilities become odds against its being wrong altogether. Odds for one token
    add up, and agreement between the sources counts extra.
    """
    both = a.beside(b)
    same = both.tokens[..., None] == both.tokens[..., None, :]

    def odds(source: Candidates, columns: slice) -> Array:
        probs = jnp.where(source.tokens >= 0, source.probs, 0)
        support = jnp.where(same[..., columns], probs[..., None, :], 0).sum(-1)
        return support / jnp.maximum(1 - probs.sum(-1, keepdims=True), 1e-3)

    split = a.tokens.shape[-1]
    from_a, from_b = odds(a, slice(split)), odds(b, slice(split, None))
    first = ~jnp.tril(same, -1).any(-1)
    weights = jnp.where(first, from_a + from_b + AGREEMENT * from_a * from_b, 0)
    sources = jnp.bitwise_or.reduce(jnp.where(same, both.sources[..., None, :], 0), axis=-1)
    return Candidates(
        both.tokens, weights / (1 + weights.sum(-1, keepdims=True)), sources, both.drawn_from
    )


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
    temperature = take(context.decode.settings.temperature, context.slots)[:, None, None]
    noise = context.noise(level, tokens) * jnp.where(temperature < GREEDY_BELOW, 0, temperature)
    known = jnp.where(tokens >= 0, probs, 0)
    scores = sharpness * (jnp.log(known) + noise)
    # The tokens that are not listed compete as one: each is at most as likely as the last listed.
    rest = jnp.maximum(1 - known.sum(-1, keepdims=True), 1e-6)
    each = jnp.minimum(rest, known.min(-1, keepdims=True, where=known > 0, initial=1))
    heat = jnp.maximum(temperature, 1 / sharpness)
    unlisted = sharpness * (jnp.log(each) + heat * jnp.log(rest / each))
    return jax.nn.softmax(jnp.concatenate([scores, unlisted], -1))[..., :-1]
