"""The two best-known training-free drafters, written against the public `Drafter` interface."""

import heapq

import jax.numpy as jnp
import numpy as np

from jax_spec.drafters import Drafter
from jax_spec.kernels.select import top_k
from jax_spec.pytree import only, pick, put, pytree, static, take
from jax_spec.tree import Choices, Tree

# The best 80 nodes fall into levels of 8, 23, 26, 16, 6 and 1; published: 8, 21, 25, 15, 8 and 3.
RANK_CHANCES = (0.45, 0.18, 0.09, 0.05, 0.033, 0.023, 0.017, 0.013)


@pytree
class PromptLookup(Drafter):
    """Copies what followed the first earlier copy of the last three tokens, or two, or one."""

    length: int = static(default=10)

    def propose(self, state, context):
        text, slots = context.decode, context.slots
        ids, lengths = take((text.ids, text.lengths), slots)
        matches = jnp.arange(ids.shape[1]) < lengths[:, None]  # by where the copy would start
        start = lengths
        for back in 1, 2, 3:
            last = text.recent(slots, back)[:, :1]
            matches &= (jnp.roll(ids, back, 1) == last) & (jnp.arange(ids.shape[1]) >= back)
            start = jnp.where(matches.any(1), matches.argmax(1), start)
        return state, Tree.chain(
            text.read(slots[:, None], start[:, None] + jnp.arange(self.length))
        )


def likeliest_shape(nodes: int) -> Choices:
    waiting, chosen = [(-1.0, ())], []
    while len(chosen) < nodes:
        chance, ranks = heapq.heappop(waiting)
        chosen.append(ranks)
        for rank, factor in enumerate(RANK_CHANCES):
            heapq.heappush(waiting, (chance * factor, (*ranks, rank)))
    return Choices.of(chosen[1:])


@pytree
class TokenRecycling(Drafter):
    """Fills a fixed tree from the target's latest top 8 after each token (arXiv 2408.08696)."""

    def init(self, sizes):
        return jnp.zeros((sizes.vocab_size, len(RANK_CHANCES)), jnp.int32)

    def commit(self, successors, verdict, context):
        rows = verdict.batch.logit_rows
        live = only(rows >= 0, jnp.arange(len(rows)))
        _, best = top_k(
            verdict.output.logits, live, k=len(RANK_CHANCES), vocab_size=len(successors)
        )
        return put(successors, only(rows >= 0, take(verdict.batch.tokens, rows)), best)

    def propose(self, successors, context):
        shape = likeliest_shape(context.sizes.tree_size)
        roots = context.decode.recent(context.slots, 1)
        parents = jnp.tile(jnp.array(shape.parents), (len(roots), 1))
        ranks = np.array([node[-1] if node else 0 for node in shape.nodes])
        tokens = jnp.broadcast_to(roots, parents.shape)
        for _ in range(shape.depth):  # each round settles one more level
            tokens = jnp.where(parents >= 0, successors[pick(tokens, parents), ranks], roots)
        return successors, Tree.of(tokens, parents)
