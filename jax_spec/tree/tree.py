"""Draft trees: parents, and the masks, offsets and paths that follow from them."""

import enum
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from jax_spec.kernels.attention import mask_bits
from jax_spec.pytree import only, pick, pytree

MAX_NODES = 256


class Source(enum.IntFlag):
    """Where a drafted token came from. Several sources may agree on one."""

    COPY = 1  # what followed the same text earlier
    RECYCLED = 2  # what the target predicted after the same text earlier
    MODEL = 4  # a draft model or head


@pytree
class Tree:
    """One tree per request. Node 0 is the root: the last token, which the target has not yet read.

    Parents precede children, and likelier nodes should come first, because a step keeps a prefix.
    The root and the padding at the end have parent -1.
    """

    tokens: Int32[Array, "n nodes"]
    parents: Int32[Array, "n nodes"]
    probs: Float32[Array, "n nodes"]  # the chance that the whole path to the node is accepted
    sources: Int32[Array, "n nodes"]
    drawn_from: Int32[Array, "n nodes"]  # workspace slot of the token's distribution, or -1

    @classmethod
    def of(
        cls,
        tokens: Int32[Array, "n nodes"],
        parents: Int32[Array, "#n nodes"],
        probs: Float32[Array, "#n #nodes"] | float = 1.0,
    ) -> "Tree":
        """A tree of fixed guesses. The root's token is never read."""
        tokens = jnp.asarray(tokens, jnp.int32)
        parents = jnp.broadcast_to(jnp.asarray(parents, jnp.int32), tokens.shape)
        probs = jnp.where(parents >= 0, probs, 0.0).astype(jnp.float32).at[:, 0].set(1)
        return cls(tokens, parents, probs, jnp.zeros_like(tokens), jnp.full_like(tokens, -1))

    @classmethod
    def chain(
        cls, drafts: Int32[Array, "n m"], probs: Float32[Array, "#n m"] | float = 1.0
    ) -> "Tree":
        """A single branch under the root. It ends at the first negative token."""
        tokens = jnp.pad(drafts, [(0, 0), (1, 0)])
        parents = only(lax.cummin(tokens, axis=1) >= 0, jnp.arange(tokens.shape[1]) - 1)
        return cls.of(
            tokens, parents, jnp.pad(jnp.broadcast_to(probs, drafts.shape), [(0, 0), (1, 0)])
        )

    @classmethod
    def roots(cls, n: int, nodes: int) -> "Tree":
        """Trees without drafts."""
        return cls.chain(jnp.full((n, nodes - 1), -1))

    @property
    def sizes(self) -> Int32[Array, " n"]:
        """Nodes in each tree, with its root."""
        return 1 + (self.parents >= 0).sum(-1, dtype=jnp.int32)

    def first(self, sizes: Int32[Array, " n"]) -> "Tree":
        """Keep a prefix of each tree."""
        kept = jnp.arange(self.parents.shape[1]) < sizes[:, None]
        return Tree(
            self.tokens, only(kept, self.parents), self.probs, self.sources, self.drawn_from
        )


def node_bits(nodes: Int32[Array, "..."], words: int) -> Int32[Array, "... words"]:
    """Packed masks with one bit each."""
    return jnp.where(nodes[..., None] // 32 == jnp.arange(words), 1 << nodes[..., None] % 32, 0)


def packed_masks(parents: Int32[Array, "n nodes"]) -> Int32[Array, "n nodes words"]:
    """For each node, its own bit and its ancestors': bit j % 32 of word j // 32 for node j."""
    size = parents.shape[1]
    nodes = jnp.broadcast_to(jnp.arange(size, dtype=jnp.int32), parents.shape)

    def double(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        masks, ancestors = carry
        return masks | pick(masks, ancestors), pick(ancestors, ancestors)

    start = node_bits(nodes, -(-size // 32)), jnp.where(parents >= 0, parents, nodes)
    return lax.fori_loop(0, math.ceil(math.log2(size)), double, start)[0]


def position_offsets(masks: Int32[Array, "... words"]) -> Int32[Array, "..."]:
    """Each node's depth, which is how far its position lies past the root's."""
    return lax.population_count(masks).sum(-1, dtype=jnp.int32) - 1


def paths(parents: Int32[Array, "n nodes"], length: int) -> Int32[Array, "n nodes length"]:
    """The nodes from the root to each leaf, in lexicographic order and padded with -1."""
    nodes = jnp.arange(parents.shape[1])

    def of_one(parents: Array, masks: Array) -> Array:
        leaf = ((parents >= 0) | (nodes == 0)) & (parents[None, :] != nodes[:, None]).all(1)
        rows = jax.vmap(lambda bits: jnp.flatnonzero(bits, size=length, fill_value=-1))(
            mask_bits(masks)
        )
        rows = only(leaf[:, None], rows)
        return rows[jnp.lexsort((*rows.T[::-1], ~leaf))]

    return jax.vmap(of_one)(parents, packed_masks(parents))
