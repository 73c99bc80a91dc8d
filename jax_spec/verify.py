"""Acceptance rules: the walk, rejection sampling and typical acceptance.

All of them go down the tree with the ordinary decode step, so every sampling feature applies. A
rule only says which distribution each node's token is drawn from. If that token is one of the
node's children, the path goes on there.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from jax_spec import decode
from jax_spec.kernels.native import repeat
from jax_spec.kernels.select import Logits
from jax_spec.pytree import only, pick, pytree, take
from jax_spec.tree import Tree
from jax_spec.workspace import Workspace

Probs = Float32[Array, " vocab"]


@pytree
class Children:
    """One node's children, in the order in which they were drafted."""

    count: Int32[Array, ""]
    tokens: Int32[Array, " most"]
    drawn_from: Int32[Array, " most"]  # rows of `table`; -1 for a fixed guess
    table: Float32[Array, "rows vocab"]

    def proposal(self, i: Int32[Array, ""]) -> Probs:
        """The distribution of child i: siblings from one row were drawn without replacement."""
        row, vocab = self.drawn_from[i], jnp.arange(self.table.shape[1])
        earlier = only((jnp.arange(len(self.tokens)) < i) & (self.drawn_from == row), self.tokens)
        left = take(self.table, row).at[earlier].set(0, mode="drop", wrap_negative_indices=False)
        return jnp.where(row >= 0, left / left.sum(), vocab == self.tokens[i])


@dataclass(frozen=True)
class Rule:
    """`reweigh(p, children, settings)` gives the distribution to draw from, in place of `p`.

    It sees one node of one request. Greedy requests bypass it.
    """

    reweigh: Callable[[Probs, Children, decode.Settings], Probs] | None = None
    # Then drafters draw the children, keep their distributions, and are not shown the target's
    # noise, and the tree's size is pinned. Any of these, done otherwise, would bias the rule.
    reads_children: bool = True


def _reject(p: Probs, children: Children, settings: decode.Settings) -> Probs:
    """Try each child in turn against what is left of `p`, with the coin flips summed out."""

    def attempt(carry: tuple[Array, Probs, Probs, Array]) -> tuple[Array, Probs, Probs, Array]:
        i, outcome, left, reached = carry
        q, token = children.proposal(i), children.tokens[i]
        excess = jnp.maximum(left - q, 0)
        # With no excess the two are equal up to rounding, and the child is certain.
        chance = jnp.where(
            excess.sum() > 0, jnp.minimum(1, left[token] / q[token]), left[token] > 0
        )
        chance = jnp.where(i < children.count, chance, 0)
        left = jnp.where((i < children.count) & (excess.sum() > 0), excess / excess.sum(), left)
        return i + 1, outcome.at[token].add(reached * chance), left, reached * (1 - chance)

    start = jnp.int32(0), jnp.zeros_like(p), p, jnp.float32(1)
    _, outcome, left, reached = repeat(
        lambda carry: carry[0] < children.count, attempt, start, len(children.tokens)
    )
    return outcome + reached * left


def _keep_typical(p: Probs, children: Children, settings: decode.Settings) -> Probs:
    """Drop the tokens that are unlikely for the entropy at hand."""
    entropy = jax.scipy.special.entr(p).sum()
    cut = jnp.minimum(settings.posterior_threshold, settings.posterior_alpha * jnp.exp(-entropy))
    kept = jnp.where(p >= jnp.minimum(cut, p.max()), p, 0)
    return kept / kept.sum()


walk = Rule(reads_children=False)  # plain decoding on logits computed early: the very same tokens
rejection = Rule(_reject)  # the same distribution, but other tokens
typical = Rule(_keep_typical, reads_children=False)  # lossy: it changes the distribution
RULES = {"walk": walk, "rejection": rejection, "typical": typical}


def accept(
    rule: Rule,
    state: decode.State,
    logits: Logits,
    slots: Int32[Array, " n"],
    root_rows: Int32[Array, " n"],
    tree: Tree,
    workspace: Workspace | None = None,
    most: int | None = None,
) -> tuple[decode.State, decode.Emitted]:
    """Emit each tree's accepted path and one more token. Node j reads row `root_rows + j`."""
    if (redistribute := rule.reweigh) is None:
        return decode.walk(state, logits, slots, root_rows, tree, most=most)
    vocab = state.limits.vocab_size
    table = workspace.probs if workspace and workspace.probs.size else jnp.zeros((1, vocab))

    def reweigh(target: decode.Distribution, live: Array, nodes: Array) -> decode.Distribution:
        is_child = (tree.parents == nodes[:, None]) & (live >= 0)[:, None]
        ordered = pick(tree, jnp.argsort(~is_child, axis=1, stable=True))
        children = Children(
            is_child.sum(1, dtype=jnp.int32), ordered.tokens, ordered.drawn_from, table
        )
        each = jax.vmap(redistribute, (0, Children(0, 0, 0, None), 0))  # type: ignore[arg-type]
        probs = each(jax.nn.softmax(target.scores), children, take(state.settings, live))
        bypass = target.greedy | ~jnp.isfinite(target.scores.max(1))
        return decode.Distribution(
            jnp.where(bypass[:, None], target.scores, jnp.log(probs)), target.greedy
        )

    return decode.walk(state, logits, slots, root_rows, tree, most=most, reweigh=reweigh)


def bias(
    rule: Rule,
    p: Sequence[float],
    q: Sequence[float],
    *,
    drawn: int = 2,
    guesses: Sequence[int] = (),
) -> float:
    """How far a rule's output strays from `p`, in total variation. An exact rule gives about 0.

    Enumerates every way to draw `drawn` children from `q` without replacement, after the fixed
    `guesses`, so keep the vocabulary small.
    """
    draws = list(itertools.permutations(np.flatnonzero(q).tolist(), drawn))
    chances = [
        math.prod(q[x] / (1 - sum(q[y] for y in draw[:i])) for i, x in enumerate(draw))
        for draw in draws
    ]
    limits = decode.Limits(vocab_size=len(p), max_len=1)
    settings = take(decode.prepare(limits, [[]], decode.SamplingParams()).settings, jnp.int32(0))
    rows = jnp.array([-1] * len(guesses) + [0] * drawn + [-1])

    def outcome(tokens: Array) -> Probs:
        children = Children(jnp.int32(len(rows) - 1), tokens, rows, jnp.array([q], jnp.float32))
        target = jnp.array(p, jnp.float32)
        return rule.reweigh(target, children, settings) if rule.reweigh else target

    outcomes = jax.vmap(outcome)(jnp.array([[*guesses, *draw, -1] for draw in draws]))
    return float(
        np.abs(np.array(chances) @ np.asarray(outcomes, np.float64) - np.array(p)).sum() / 2
    )
