"""A smaller model with the same tokenizer, as a drafter."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from jax_spec import ragged
from jax_spec.drafters.interface import Context, Sizes
from jax_spec.drafters.neural import Neural, NeuralState, PerNode
from jax_spec.drafters.pricing import LIKELY_ANSWER
from jax_spec.kernels.select import Logits
from jax_spec.models import Decoder, Model
from jax_spec.pytree import only, put, pytree, take
from jax_spec.tree import Frontier, Tree

BEST_SAVING = 0.5  # of an answer's time, if neither rows nor passes cost anything


@pytree
class Progress:
    cache: Any
    seen: Int32[Array, " slots"]  # cache rows filled; while a tree grows, its entries count too


@pytree
class DraftModel(Neural):
    """Each pass reads all that the model has not yet seen: text first, then the working tree.

    So it can sit out any number of levels or steps. A span that lookup copies costs no pass.
    """

    model: Model

    @property
    def lookahead(self) -> int:
        return self.entries

    def network(self, target: Decoder) -> Any:
        return self.model

    def init(self, sizes: Sizes) -> NeuralState:
        return self.start(
            sizes,
            Progress(self.model.init_cache(sizes.layout), jnp.zeros(sizes.layout.slots, jnp.int32)),
        )

    def reset(self, state: NeuralState, slots: Int32[Array, " n"]) -> NeuralState:
        return replace(
            super().reset(state, slots), own=replace(state.own, seen=put(state.own.seen, slots, 0))
        )

    def propose(self, state: NeuralState, context: Context) -> tuple[NeuralState, Tree]:
        state, tree = super().propose(state, context)
        seen = jnp.minimum(state.own.seen, context.decode.lengths)  # forget the working tree
        return replace(state, own=replace(state.own, seen=seen)), tree

    def prospects(
        self, frontier: Frontier, copied: Float32[Array, "n width"]
    ) -> Float32[Array, "n width"]:
        return frontier.probs * (1 - copied)

    def predict(
        self, state: NeuralState, context: Context, frontier: Frontier, wanted: Bool[Array, " n"]
    ) -> tuple[NeuralState, Logits, PerNode]:
        slots, width, text = context.slots, frontier.width, context.decode
        seen, roots = take(state.own.seen, slots), take(text.lengths, slots) - 1
        # Reading the text so far must be repaid by the tokens that are still to come.
        prices, lag = context.prices, jnp.maximum(roots - seen - context.sizes.tree_size, 0)
        to_come = jnp.minimum(take(text.remaining, slots), LIKELY_ANSWER)
        margin = prices.cheapness - prices.draft_pass / context.ready.sum().clip(1)
        saved = to_come * BEST_SAVING * margin
        affordable = context.sizes.sampled | (lag * prices.draft_token <= jnp.maximum(saved, 0))
        reading = (frontier.level == 0) & (slots >= 0) & ~context.ready & (prices.cheapness > 0)
        end = roots + jnp.where(wanted, frontier.entries[-1] + 1, 0)
        unread = jnp.where((wanted | reading) & affordable, jnp.maximum(end - seen, 0), 0)

        rows = max(context.rows, len(slots) * (width + 2))
        granted = ragged.split_fuse(jnp.minimum(unread, self.model.max_chunk or rows), rows)
        n_chunk = jnp.clip(roots - seen, 0, granted)
        complete = wanted & (granted > 0) & (granted == unread)
        n_logits = jnp.where(complete, jnp.where(frontier.level > 0, width, 1), 0)
        sequences = ragged.Sequences(
            slots,
            context.tables,
            seen,
            n_chunk,
            granted - n_chunk,
            jnp.maximum(seen - roots, 0),
            n_logits,
        )
        batch = ragged.pack(
            sequences,
            text.ids,
            frontier.tokens,
            frontier.masks,
            rows=rows,
            logit_rows=len(slots) * width,
        )
        cache, output = self.model.forward(state.own.cache, batch)
        state = replace(state, own=Progress(cache, put(state.own.seen, slots, seen + granted)))
        return (
            state,
            output.logits,
            only(complete[:, None], sequences.logit_starts[:, None] + jnp.arange(width)),
        )
