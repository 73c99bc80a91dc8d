"""Medusa heads: head i guesses the token at depth i + 1, from the last accepted hidden state."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jax_spec.drafters.interface import Context, Sizes, Verdict
from jax_spec.drafters.neural import Neural, NeuralState, PerNode
from jax_spec.kernels.select import Logits
from jax_spec.models import Decoder
from jax_spec.models.linear import Count, Rows, Weight, linear
from jax_spec.pytree import only, pick, pytree, static, take
from jax_spec.tree import Frontier


@pytree
class MedusaHead:
    blocks: tuple[Weight, ...]
    output: Weight | None  # None for the target's own

    def logits(self, target: Decoder, x: Rows, live: Count) -> Rows:
        for block in self.blocks:
            x += jax.nn.silu(linear(block, x, live))
        return linear(self.output, x, live) if self.output else target.unembed(x, live)


@pytree
class Medusa(Neural):
    """Drafts every level from one hidden state, which lies in the workspace."""

    heads: tuple[MedusaHead, ...]
    token_ids: Int32[Array, " draft_vocab"] | None
    target_layers: int = static()
    hidden_size: int = static()

    @property
    def taps(self) -> tuple[int, ...]:
        return (self.target_layers,)

    @property
    def vocabulary(self) -> Int32[Array, " draft_vocab"] | None:
        return self.token_ids

    def network(self, target: Decoder) -> Any:
        return self.heads[0].blocks, self.heads[0].output or target.output

    def init(self, sizes: Sizes) -> NeuralState:
        return self.start(sizes, hidden_size=self.hidden_size)

    def commit(self, state: NeuralState, verdict: Verdict, context: Context) -> NeuralState:
        sequences, emitted = verdict.batch.sequences, verdict.emitted
        last = (sequences.starts + sequences.n_chunk)[:, None] + pick(
            emitted.path, emitted.count[:, None] - 1
        )
        state = super().commit(state, verdict, context)
        state, slots = state.claim(context.slots, jnp.zeros(1, jnp.int32), context.ready[:, None])
        return replace(
            state,
            workspace=state.workspace.scatter_hidden(slots, take(verdict.output.hidden[0], last)),
        )

    def predict(
        self, state: NeuralState, context: Context, frontier: Frontier, wanted: Bool[Array, " n"]
    ) -> tuple[NeuralState, Logits, PerNode]:
        hidden = state.workspace.gather_hidden(take(state.held[:, 0], context.slots))
        rows = only(wanted, jnp.arange(len(wanted), dtype=jnp.int32))
        heads = [functools.partial(head.logits, context.target) for head in self.heads]  # type: ignore[arg-type]
        return (
            state,
            lax.switch(frontier.level, heads, hidden, rows.max() + 1),
            jnp.repeat(rows[:, None], frontier.width, 1),
        )
