"""Drafters that are a source of candidates for the one tree builder."""

import functools
from typing import Any

import jax.numpy as jnp

from jax_spec.drafters.interface import Context, Drafter
from jax_spec.tree import Candidates, Choices, Frontier, Tree, grow

RECENT = 8  # tokens of text that each frontier node carries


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
        """`fanout` candidates for each node of the frontier."""
        raise NotImplementedError

    def propose(self, state: Any, context: Context) -> tuple[Any, Tree]:
        def calibrated(state: Any, frontier: Frontier) -> tuple[Any, Candidates]:
            state, found = self.expand(state, context, frontier)
            return state, context.calibration.correct(found, context.decode, context.slots)

        nodes = context.sizes.tree_size
        share = context.rows // (2 * len(context.slots))  # in a large batch, trees stay small
        width = self.width or max(2, min(nodes, share) // 4)
        build = functools.partial(
            grow,
            recent=context.decode.recent(context.slots, RECENT),
            wanted=context.ready,
            nodes=nodes,
            depth=max(1, min(self.depth, nodes - 1)),
            width=width,
            fanout=self.fanout,
            floors=context.prices.floors,
        )
        if self.choices is None:
            return build(calibrated, state)
        (state, _), tree = build(
            self.choices.impose(calibrated),
            (state, jnp.zeros((len(context.slots), width), jnp.int32)),
        )
        return state, tree
