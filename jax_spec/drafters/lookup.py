"""The default drafter, which needs no training and no second model.

Two hash tables are keyed on the last few tokens. One holds what followed them earlier in this
request or a sibling. The other holds what the target predicted after them, recycled from logits
that it had to compute anyway, and stays warm across requests. A collision costs only a bad draft.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from jax_spec import decode
from jax_spec.drafters.growing import RECENT, Growing, anticipate, merge
from jax_spec.drafters.interface import Context, Sizes, Verdict
from jax_spec.kernels.atoms import unroll
from jax_spec.kernels.attention import mask_bits
from jax_spec.kernels.native import on_cpu_path
from jax_spec.kernels.noise import scramble
from jax_spec.kernels.select import top_log_probs
from jax_spec.pytree import only, pick, put, pytree, static, take
from jax_spec.ragged import split_fuse
from jax_spec.tree import Candidates, Frontier, Source

# Key lengths, each with its share of the probability that longer keys leave.
COPY_TRUST = {1: 0.15, 2: 0.25, 3: 0.25, 5: 0.35, 8: 0.5}
RECYCLE_TRUST = {1: 0.35, 2: 0.35, 3: 0.35}
SUCCESSORS = 6


@pytree
class Table:
    keys: UInt32[Array, " size"]
    tokens: Int32[Array, "size k"]
    probs: Float32[Array, "size k"]

    @classmethod
    def init(cls, size: int, k: int) -> "Table":
        return cls(
            jnp.zeros(size, jnp.uint32), jnp.full((size, k), -1, jnp.int32), jnp.zeros((size, k))
        )

    def _cells(self, keys: UInt32[Array, "..."]) -> Int32[Array, "..."]:
        return (keys % len(self.keys)).astype(jnp.int32)

    def store(
        self, wanted: Array, keys: UInt32[Array, "m orders"], tokens: Array, probs: Array
    ) -> "Table":
        cells = only(wanted[:, None], self._cells(keys))
        if not on_cpu_path():  # where any write to a cell may win, devices would draft apart
            flat, order = cells.ravel(), jnp.argsort(cells.ravel(), stable=True)
            last = flat[order] != jnp.append(flat[order][1:], -1)
            cells = only(last[jnp.argsort(order)], flat).reshape(cells.shape)
        return put(self, cells, Table(keys, tokens[:, None], probs[:, None]))

    def find(
        self, keys: UInt32[Array, "... orders"]
    ) -> tuple[Int32[Array, "... orders k"], Float32[Array, "... orders k"]]:
        entries = take(self, self._cells(keys))
        hit = (entries.keys == keys)[..., None]
        return only(hit, entries.tokens), jnp.where(hit, entries.probs, 0)


@pytree
class LookupState:
    copies: Table
    recycled: Table
    indexed: Int32[Array, " slots"]  # how much of each text is in `copies`


def _keys(
    recent: Int32[Array, "... recent"], orders: dict[int, float], salt: Array | int = 0
) -> UInt32[Array, "... orders"]:
    """A hash of each text's last tokens, for each key length."""
    back = np.arange(RECENT, 0, -1, dtype=np.uint32)
    weights = np.where(back <= np.array(list(orders))[:, None], scramble(back) | 1, np.uint32(0))
    return scramble(
        ((recent[..., None, :] + 2).astype(jnp.uint32) * weights).sum(-1, dtype=jnp.uint32) + salt
    )


def _family(state: decode.State, slots: Int32[Array, " n"]) -> UInt32[Array, " n"]:
    """A fingerprint of the prompt, so that siblings share their copies and strangers do not."""
    probes = jnp.arange(32, dtype=jnp.int32)
    lengths = take(state.prompt_lengths, slots)[:, None]
    sample = state.read(
        slots[:, None], jnp.concatenate([lengths * probes // 32, lengths - 1 - probes], 1)
    )
    return scramble(sample.astype(jnp.uint32) * 64 + jnp.arange(64, dtype=jnp.uint32)).sum(
        1, dtype=jnp.uint32
    )


def _node_texts(verdict: Verdict) -> Int32[Array, "logit_rows recent"]:
    """The text that ends in each verified node."""
    batch, rows = verdict.batch, verdict.batch.logit_rows
    seq, positions, prefix, masks = take(
        (batch.seq, batch.positions, batch.prefix, batch.masks), rows
    )
    wanted = positions[:, None] + jnp.arange(1 - RECENT, 1)
    depths = wanted - prefix[:, None]
    ancestors = (jnp.cumsum(mask_bits(masks), 1)[:, None] <= depths[..., None]).sum(-1)
    known = verdict.decode.read(take(batch.sequences.slots, seq)[:, None], wanted)
    return jnp.where(depths > 0, pick(take(verdict.tree.tokens, seq), ancestors), known)


def _back_off(
    trust: dict[int, float], hit: Bool[Array, "... orders"]
) -> Float32[Array, "... orders"]:
    """Each key that hits takes its share of what the longer ones have left."""
    shares = jnp.where(hit, np.array(list(trust.values()), np.float32), 0)
    longer = np.triu(np.ones((len(trust), len(trust)), bool), 1)
    return shares * jnp.where(longer, 1 - shares[..., None, :], 1).prod(-1)


@pytree
class Lookup(Growing):
    """Copies from the text so far, and recycles the target's earlier predictions."""

    depth: int = static(default=15)
    width: int = static(default=0)
    table_size: int = static(default=2**18)
    choices = None

    @property
    def fanout(self) -> int:  # type: ignore[override]
        return len(COPY_TRUST) + len(RECYCLE_TRUST) * SUCCESSORS

    def init(self, sizes: Sizes) -> LookupState:
        tables = Table.init(2 * self.table_size, 1), Table.init(self.table_size, SUCCESSORS)
        return LookupState(*tables, jnp.zeros(sizes.layout.slots, jnp.int32))

    def reset(self, state: LookupState, slots: Int32[Array, " n"]) -> LookupState:
        return replace(state, indexed=put(state.indexed, slots, 0))

    def commit(self, state: LookupState, verdict: Verdict, context: Context) -> LookupState:
        text, slots = verdict.decode, verdict.batch.sequences.slots
        indexed, lengths = take((state.indexed, text.lengths), slots)
        counts = split_fuse(jnp.where(slots >= 0, lengths - indexed, 0), 2 * context.rows)
        seq, offset = unroll(counts, 2 * context.rows)
        spans = text.read(
            take(slots, seq)[:, None],
            (take(indexed, seq) + offset)[:, None] + jnp.arange(-RECENT, 1),
        )
        keys = _keys(spans[:, :-1], COPY_TRUST, take(_family(text, slots), seq)[:, None])
        copies = state.copies.store(seq >= 0, keys, spans[:, -1:], jnp.ones((len(seq), 1)))

        # Recycled guesses are seldom even odds: where rows cost that much, skip them.
        scored = (verdict.batch.logit_rows >= 0) & (context.floor < 0.5)
        rows = only(scored, jnp.arange(len(scored), dtype=jnp.int32))
        log_probs, tokens = top_log_probs(
            verdict.output.logits, rows, SUCCESSORS, text.limits.vocab_size
        )
        recycled = state.recycled.store(
            scored, _keys(_node_texts(verdict), RECYCLE_TRUST), tokens, jnp.exp(log_probs)
        )
        return LookupState(copies, recycled, put(state.indexed, slots, indexed + counts))

    def expand(
        self, state: LookupState, context: Context, frontier: Frontier
    ) -> tuple[LookupState, Candidates]:
        family = _family(context.decode, context.slots)[:, None, None]
        copied, hits = state.copies.find(_keys(frontier.recent, COPY_TRUST, family))
        recycled, probs = state.recycled.find(_keys(frontier.recent, RECYCLE_TRUST))
        n, width = frontier.probs.shape
        by_order = (n, -1, SUCCESSORS)
        chances = anticipate(
            context, frontier.level, recycled.reshape(by_order), probs.reshape(by_order), 1.5
        )
        chances = (
            chances.reshape(probs.shape)
            * _back_off(RECYCLE_TRUST, recycled[..., 0] >= 0)[..., None]
        )
        return state, merge(
            Candidates.of(copied[..., 0], _back_off(COPY_TRUST, hits[..., 0] > 0), Source.COPY),
            Candidates.of(
                recycled.reshape(n, width, -1), chances.reshape(n, width, -1), Source.RECYCLED
            ),
        )
