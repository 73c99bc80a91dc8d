"""The one tree builder: grow a level at a time from any source, then keep the likeliest nodes.

This is EAGLE-2's growth and re-ranking. A child is never likelier than its parent and ties go to
the older candidate, so the best nodes always form a tree, and so does every prefix of them.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from jax_spec.kernels.native import repeat
from jax_spec.pytree import only, pick, pytree
from jax_spec.tree.tree import Tree, node_bits

C = TypeVar("C")
Growth = tuple[Any, "Frontier", Array, Tree]  # the carry, the frontier, its pool ids, and the pool


@pytree
class Candidates:
    """Children for each frontier node. Those with probability 0 do not exist."""

    tokens: Int32[Array, "n width k"]
    probs: Float32[Array, "n width k"]  # the chance of acceptance, given the parent's
    sources: Int32[Array, "n width k"]
    drawn_from: Int32[Array, "n width k"]

    @classmethod
    def of(
        cls, tokens: Int32[Array, "n width k"], probs: Float32[Array, "n width k"], source: int
    ) -> "Candidates":
        """Fixed guesses, all from one `Source`."""
        return cls(tokens, probs, jnp.full_like(tokens, source), jnp.full_like(tokens, -1))

    def beside(self, other: "Candidates") -> "Candidates":
        """Both lists for each node, end to end."""
        return jax.tree.map(lambda a, b: jnp.concatenate([a, b], -1), self, other)

    def best(self, k: int) -> "Candidates":
        """The likeliest `k` for each node."""
        order = lax.top_k(self.probs, min(k, self.probs.shape[-1]))[1]
        return jax.tree.map(lambda field: jnp.take_along_axis(field, order, -1, mode="clip"), self)


@pytree
class Frontier:
    """The nodes to expand at one level, likeliest first.

    All frontiers so far form the working tree: entry 0 is the root, and node i of level l >= 1 is
    entry 1 + (l - 1) * width + i. A drafter with a cache stores them in this order.
    """

    level: Int32[Array, ""]
    probs: Float32[Array, "n width"]  # 0 for padding
    bar: Float32[Array, " n"]  # a new node that is no likelier than this would not be verified
    parents: Int32[Array, "n width"]  # index in the previous frontier
    ranks: Int32[Array, "n width"]  # index among the parent's candidates
    recent: Int32[Array, "n width recent"]  # the text that ends in each node, -1 before its start
    tokens: Int32[Array, "n entries"]  # of the working tree
    masks: Int32[Array, "n entries words"]

    @property
    def width(self) -> int:
        """Nodes in a level, padding included."""
        return self.probs.shape[1]

    @property
    def entries(self) -> Int32[Array, " width"]:
        """Where this level lies in the working tree. At level 0, the root stands for every node."""
        return jnp.where(
            self.level > 0, 1 + (self.level - 1) * self.width + jnp.arange(self.width), 0
        )


def _root(
    recent: Int32[Array, "n recent"],
    chance: Float32[Array, " n"],
    bar: Float32[Array, " n"],
    width: int,
    depth: int,
) -> Frontier:
    n, entries = len(recent), 1 + (depth - 1) * width
    zeros = jnp.zeros((n, width), jnp.int32)
    masks = node_bits(jnp.zeros((n, entries), jnp.int32), -(-entries // 32))
    tokens = jnp.zeros((n, entries), jnp.int32).at[:, 0].set(recent[:, -1])
    probs = jnp.zeros((n, width)).at[:, 0].set(chance)
    texts = jnp.repeat(recent[:, None], width, 1)
    return Frontier(jnp.int32(0), probs, bar, zeros, zeros, texts, tokens, masks)


def _descend(
    frontier: Frontier, children: Tree, k: int, bar: Float32[Array, " n"]
) -> tuple[Frontier, Int32[Array, "n width"]]:
    """The next frontier, and where it lies among the `children` of this one."""
    probs, best = lax.top_k(children.probs, frontier.width)
    parents, tokens = best // k, jnp.maximum(pick(children.tokens, best), 0)
    recent = jnp.concatenate([pick(frontier.recent, parents)[..., 1:], tokens[..., None]], -1)
    entries = 1 + frontier.level * frontier.width + jnp.arange(frontier.width)
    masks = pick(frontier.masks, frontier.entries[parents]) | node_bits(
        entries, frontier.masks.shape[2]
    )
    tokens = frontier.tokens.at[:, entries].set(tokens, mode="drop")
    masks = frontier.masks.at[:, entries].set(masks, mode="drop")
    return Frontier(frontier.level + 1, probs, bar, parents, best % k, recent, tokens, masks), best


def rerank(pool: Tree, nodes: int) -> Tree:
    """The likeliest `nodes` nodes of a larger tree, best first."""
    probs, best = lax.top_k(pool.probs, min(nodes, pool.probs.shape[1]))
    tree = pick(pool, best)
    parents = jnp.argmax(tree.parents[..., None] == best[:, None], -1).astype(jnp.int32)
    parents = only((tree.parents >= 0) & (probs > 0), parents)
    return Tree(tree.tokens, parents, probs, tree.sources, tree.drawn_from)


def grow(
    expand: Callable[[C, Frontier], tuple[C, Candidates]],
    carry: C,
    recent: Int32[Array, "n recent"],
    wanted: Array,
    *,
    nodes: int,
    depth: int,
    width: int,
    fanout: int,
    floors: Float32[Array, " nodes"] | float = 0.0,
) -> tuple[C, Tree]:
    """Build trees of up to `nodes` nodes under the texts that end in `recent`, where `wanted`.

    `expand` offers `fanout` children for each of `width` nodes, up to `depth` times. Growth stops
    early once no child could be kept. To be the tree's node j, it must be likelier than
    `floors[j]`, and than the node that is there now.
    """
    n, per_level = len(recent), width * fanout

    def bar(pool: Tree) -> Array:
        return jnp.maximum(lax.top_k(pool.probs, nodes)[0], floors).min(1)

    def promising(growth: Growth) -> Array:
        frontier = growth[1]
        hopeful = (frontier.probs[:, 0] > frontier.bar).any()
        return (frontier.level == 0) | ((frontier.level < depth) & hopeful)

    def extend(growth: Growth) -> Growth:
        carry, frontier, pool_ids, pool = growth
        carry, found = expand(carry, frontier)
        chances = jnp.where((found.tokens >= 0) & (found.probs > 0), jnp.minimum(found.probs, 1), 0)
        parents = jnp.broadcast_to(pool_ids[..., None], found.tokens.shape)
        fields = (
            found.tokens,
            parents,
            frontier.probs[..., None] * chances,
            found.sources,
            found.drawn_from,
        )
        children = Tree(*(field.reshape(n, per_level) for field in fields))
        first = 1 + frontier.level * per_level
        pool = jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(old, new, first, 1), pool, children
        )
        frontier, best = _descend(frontier, children, fanout, bar(pool))
        return carry, frontier, first + best, pool

    pool = Tree.roots(n, max(nodes, 1 + depth * per_level))
    root = _root(recent, wanted.astype(jnp.float32), bar(pool), width, depth)
    carry, _, _, pool = repeat(promising, extend, (carry, root, root.parents, pool), depth)
    return carry, rerank(pool, nodes)
