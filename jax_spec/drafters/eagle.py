"""Drafting with an EAGLE head, of any version."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from jax_spec import ragged
from jax_spec.drafters.eagle_head import EagleHead
from jax_spec.drafters.interface import Context, Sizes, Verdict
from jax_spec.drafters.neural import Neural, NeuralState, PerNode
from jax_spec.kernels.select import Logits
from jax_spec.models import Decoder
from jax_spec.models.layer import Attend
from jax_spec.models.linear import Rows
from jax_spec.pytree import only, pytree, take
from jax_spec.ragged import Batch, KVCache
from jax_spec.tree import Frontier


def first_pass(verdict: Verdict) -> tuple[Batch, Int32[Array, " rows"]]:
    """The head's batch for what the target has just committed, and each row's row of features.

    Each position is paired with the token after it. At the end of a prompt's earlier chunk, that
    is the prompt's own next token, and not what the target would have predicted.
    """
    sequences, rows = verdict.batch.sequences, len(verdict.batch.seq)
    counts, none = sequences.n_chunk + verdict.emitted.count, jnp.zeros_like(sequences.seen)
    batch = ragged.pack_chunks(
        sequences.slots,
        sequences.tables,
        sequences.seen,
        counts,
        none,
        verdict.decode.ids,
        rows=rows,
        logit_rows=1,
    )
    slots, starts, seen, n_chunk = take(
        (sequences.slots, sequences.starts, sequences.seen, sequences.n_chunk), batch.seq
    )
    offsets = batch.positions - seen
    offsets = jnp.where(
        offsets < n_chunk, offsets, n_chunk + verdict.emitted.path[batch.seq, offsets - n_chunk]
    )
    following = jnp.maximum(verdict.decode.read(slots, batch.positions + 1), 0)
    return replace(batch, tokens=following), starts + offsets


@pytree
class Eagle(Neural):
    """The head's cache shares the target's block tables. Its output for each node that may get
    children lies in the workspace."""

    head: EagleHead
    rotations: Float32[Array, "positions 2 half"]
    token_ids: Int32[Array, " draft_vocab"] | None

    @property
    def taps(self) -> tuple[int, ...]:
        return self.head.config.taps

    @property
    def lookahead(self) -> int:
        return self.entries

    @property
    def vocabulary(self) -> Int32[Array, " draft_vocab"] | None:
        return self.token_ids

    def network(self, target: Decoder) -> Any:
        return self.head.layers, self.head.output or target.output

    def init(self, sizes: Sizes) -> NeuralState:
        config = self.head.config.layers
        cache = KVCache.init(
            config.layers, sizes.layout.blocks, config.kv_heads, config.head_size, config.dtype
        )
        return self.start(sizes, cache, config.hidden_size)

    def commit(self, state: NeuralState, verdict: Verdict, context: Context) -> NeuralState:
        batch, rows = first_pass(verdict)
        inputs = self.head.absorb(take(verdict.output.hidden, rows), batch.live_rows)
        state, outputs = self._run(super().commit(state, verdict, context), context, batch, inputs)
        last = batch.sequences.starts + batch.sequences.n_tokens - 1
        state, slots = state.claim(context.slots, jnp.zeros(1, jnp.int32), context.ready[:, None])
        return replace(
            state, workspace=state.workspace.scatter_hidden(slots, take(outputs, last[:, None]))
        )

    def predict(
        self, state: NeuralState, context: Context, frontier: Frontier, wanted: Bool[Array, " n"]
    ) -> tuple[NeuralState, Logits, PerNode]:
        n, width = frontier.probs.shape
        counts, none = jnp.where(wanted & (frontier.level > 0), width, 0), jnp.zeros(n, jnp.int32)
        # The root's token went into the cache with the position before it.
        roots, first = take(context.decode.lengths, context.slots) - 2, frontier.entries[0]
        sequences = ragged.Sequences(
            context.slots, context.tables, roots + first, none, counts, none + first, none
        )
        batch = ragged.pack(
            sequences,
            context.decode.ids,
            frontier.tokens,
            frontier.masks,
            rows=n * width,
            logit_rows=1,
        )

        parents = jnp.where(frontier.level > 1, first - width + frontier.parents, 0)
        inputs = state.workspace.gather_hidden(state.held[context.slots[:, None], parents])
        state, outputs = self._run(
            state, context, batch, inputs[batch.seq, jnp.arange(n * width) % width]
        )
        state, slots = state.claim(
            context.slots, frontier.entries, wanted[:, None] & (frontier.probs > 0)
        )
        outputs = take(outputs, sequences.starts[:, None] + jnp.arange(width))
        state = replace(
            state,
            workspace=state.workspace.scatter_hidden(only(frontier.level > 0, slots), outputs),
        )

        hidden = state.workspace.gather_hidden(slots).reshape(n * width, -1)
        rows = only(slots >= 0, jnp.arange(n * width, dtype=jnp.int32).reshape(n, width))
        return state, self.head.logits(context.target, hidden, rows.max() + 1), rows  # type: ignore[arg-type]

    def _run(
        self, state: NeuralState, context: Context, batch: Batch, inputs: Rows
    ) -> tuple[NeuralState, Rows]:
        plan, rotations = ragged.Plan.of(batch), take(self.rotations, batch.positions)

        def attention(cache: KVCache, layer: int) -> Attend[KVCache]:
            spec = self.head.config.layers.attention(layer)
            return lambda qkv, norms: cache.attend(
                plan, jnp.int32(layer), qkv, rotations, norms, spec
            )  # type: ignore[arg-type]

        embedded = self.head.embed(context.target, batch.tokens, batch.live_rows)  # type: ignore[arg-type]
        cache, outputs = self.head.run(embedded, inputs, batch.live_rows, state.own, attention)
        return replace(state, own=cache), outputs
