"""Static trees. A choice names a node by the ranks that lead to it: (0, 2) is the third-best child
of the root's best child."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jax_spec.pytree import only, pick
from jax_spec.tree.growth import Candidates, Frontier
from jax_spec.tree.tree import MAX_NODES

C = TypeVar("C")


@dataclass(frozen=True)
class Choices:
    """A tree's shape. Nodes are numbered by depth, then by their ranks; node 0 is the root."""

    nodes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, choices: Iterable[Sequence[int]]) -> "Choices":
        """From lists of ranks in any order. A node without its parent is refused."""
        nodes = sorted([(), *map(tuple, choices)], key=lambda choice: (len(choice), choice))
        if not 1 < len(nodes) <= MAX_NODES or len(set(nodes)) < len(nodes):
            raise ValueError(
                f"choices must be 1 to {MAX_NODES - 1} distinct, non-empty lists of ranks"
            )
        for choice in nodes[1:]:
            if choice[:-1] not in nodes or not 0 <= choice[-1] < MAX_NODES:
                raise ValueError(
                    f"the choice {list(choice)} lacks its parent, or has a rank out of range"
                )
        return cls(tuple(nodes))

    @property
    def parents(self) -> list[int]:
        """Each node's parent, and -1 for the root."""
        return [-1, *(self.nodes.index(choice[:-1]) for choice in self.nodes[1:])]

    @property
    def depth(self) -> int:
        """Of the deepest node."""
        return len(self.nodes[-1])

    @property
    def width(self) -> int:
        """The most nodes at one depth."""
        return int(np.bincount([len(choice) for choice in self.nodes]).max())

    @property
    def top_ks(self) -> list[int]:
        """How many ranks each depth uses."""
        return [
            1 + max(choice[-1] for choice in self.nodes if len(choice) == depth + 1)
            for depth in range(self.depth)
        ]

    @property
    def skips_ranks(self) -> bool:
        """Whether a node lacks a sibling of better rank."""
        return any(
            choice[-1] and (*choice[:-1], choice[-1] - 1) not in self.nodes
            for choice in self.nodes[1:]
        )

    def impose(
        self, expand: Callable[[C, Frontier], tuple[C, Candidates]]
    ) -> Callable[[tuple[C, Array], Frontier], tuple[tuple[C, Array], Candidates]]:
        """Make the tree builder produce this shape, by scoring node j as 0.99 ** j.

        The carry gains each frontier node's number, which starts as zeros [n, width].
        """
        children = np.full((len(self.nodes), MAX_NODES), -1, np.int32)
        children[self.parents[1:], [choice[-1] for choice in self.nodes[1:]]] = range(
            1, len(self.nodes)
        )

        def shaped(
            carry: tuple[C, Array], frontier: Frontier
        ) -> tuple[tuple[C, Array], Candidates]:
            inner, found = expand(carry[0], frontier)
            table = jnp.asarray(children[:, : found.tokens.shape[2]])
            numbers = jnp.where(
                frontier.level > 0, table[pick(carry[1], frontier.parents), frontier.ranks], 0
            )
            below = only(found.tokens >= 0, table[numbers])
            return (inner, numbers), replace(
                found, probs=jnp.where(below >= 0, 0.99 ** (below - numbers[..., None]), 0)
            )

        return shaped
