"""The trees of all slots between steps, with what attention needs of them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jax_spec.pytree import only, put, pytree, take
from jax_spec.tree.tree import MAX_NODES, Tree, packed_masks, position_offsets


@pytree
class TreeBuffers:
    """Indexed by slot in the state, and by row once packed."""

    tree: Tree
    masks: Int32[Array, "n nodes words"]
    offsets: Int32[Array, "n nodes"]

    @classmethod
    def init(cls, slots: int, nodes: int) -> "TreeBuffers":
        """A bare root in each slot."""
        if not 1 <= nodes <= MAX_NODES:
            raise ValueError(f"tree_size must be between 1 and {MAX_NODES}, not {nodes}")
        return cls.of(Tree.roots(slots, nodes))

    @classmethod
    def of(cls, tree: Tree) -> "TreeBuffers":
        """Derive the masks and offsets."""
        masks = packed_masks(tree.parents)
        return cls(tree, masks, position_offsets(masks))

    def pack(self, slots: Int32[Array, " n"], generating: Bool[Array, " n"]) -> "TreeBuffers":
        """Gather into batch order. A request that is still reading its prompt gets only a root."""
        rows = take(self, slots)
        tree = rows.tree.first(jnp.where(generating, rows.tree.sizes, 1))
        return TreeBuffers(tree, rows.masks, rows.offsets)

    def clear(self, slots: Int32[Array, " n"]) -> "TreeBuffers":
        """Leave these slots a bare root. What lies under padding is never read."""
        return replace(self, tree=replace(self.tree, parents=put(self.tree.parents, slots, -1)))

    def unpack(self, slots: Int32[Array, " n"], tree: Tree, vocab_size: int) -> "TreeBuffers":
        """Store the next trees, each cut at its first malformed node, and fitted to the buffers."""
        nodes = self.offsets.shape[1]
        blank = Tree.roots(len(slots), nodes)
        tree = jax.tree.map(
            lambda empty, new: empty.at[:, : new.shape[1]].set(new[:, :nodes]), blank, tree
        )
        index = jnp.arange(nodes)
        sound = (tree.parents >= 0) & (tree.parents < index)
        sound &= (tree.tokens >= 0) & (tree.tokens < vocab_size)
        kept = lax.cummin((sound | (index == 0)).astype(jnp.int32), axis=1) * index > 0
        tree = Tree(
            tree.tokens, only(kept, tree.parents), tree.probs, tree.sources, tree.drawn_from
        )
        return put(self, slots, TreeBuffers.of(tree))
