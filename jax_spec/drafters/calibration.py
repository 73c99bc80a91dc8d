"""Puts all sources on one scale, by learning from each step how far to believe them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from jax_spec import decode
from jax_spec.pytree import pick, pytree, take
from jax_spec.tree import Candidates, Source, Tree

COMBINATIONS = 2 ** len(Source)
LEARNING_RATE = 0.03


def _logit(probs: Float32[Array, "..."]) -> Float32[Array, "..."]:
    return jax.scipy.special.logit(jnp.clip(probs, 1e-6, 1 - 1e-4))


def _kinds(
    sources: Int32[Array, "n ..."], state: decode.State, slots: Int32[Array, " n"]
) -> Int32[Array, "n ..."]:
    sampling = ~take(state.settings.greedy, slots)
    return sources % COMBINATIONS + COMBINATIONS * sampling.reshape(-1, *[1] * (sources.ndim - 1))


@pytree
class Calibration:
    """A logistic regression on the claimed log-odds, per mix of sources, greedy or not."""

    slopes: Float32[Array, " kinds"]
    offsets: Float32[Array, " kinds"]

    @classmethod
    def init(cls) -> "Calibration":
        """Believes every source as it is."""
        return cls(jnp.ones(2 * COMBINATIONS), jnp.zeros(2 * COMBINATIONS))

    def correct(
        self, found: Candidates, state: decode.State, slots: Int32[Array, " n"]
    ) -> Candidates:
        """Replace each candidate's claimed probability by the learnt one."""
        line = take(self, _kinds(found.sources, state, slots))
        corrected = jax.nn.sigmoid(line.slopes * _logit(found.probs) + line.offsets)
        return replace(found, probs=jnp.where(found.probs > 0, corrected, 0))

    def learn(
        self, tree: Tree, emitted: decode.Emitted, state: decode.State, slots: Int32[Array, " n"]
    ) -> "Calibration":
        """One gradient step. Every child of a visited node is a trial, verified or not."""
        visits = (tree.parents[..., None] == emitted.path[:, None]) & (emitted.path >= 0)[:, None]
        hits = (visits & (tree.tokens[..., None] == emitted.tokens[:, None])).any(-1)
        claimed = tree.probs / pick(tree.probs, tree.parents)
        trials = visits.any(-1) & (claimed > 0) & (claimed <= 1)
        kinds = _kinds(tree.sources, state, slots)
        line, errors = take(self, kinds), hits - claimed
        inputs = (_logit(claimed) - line.offsets) / line.slopes

        def step(gradients: Array) -> Array:
            mine = trials[..., None] & (kinds[..., None] == jnp.arange(len(self.slopes)))
            total = jnp.where(mine, gradients[..., None], 0).sum((0, 1))
            return LEARNING_RATE * jnp.clip(total, -4, 4)

        slopes = jnp.clip(self.slopes + step(errors * inputs / 4), 0.25, 4)
        return Calibration(slopes, jnp.clip(self.offsets + step(errors), -6, 6))
