"""The default drafter, which needs no training and no second model.

Two hash tables are keyed on the last few tokens. One holds what followed them earlier in this
request or a sibling. The other holds what the target predicted after them, in a prompt or at any
node of a tree, accepted or not. It stays warm across requests.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, UInt32

from jax_spec import decode
from jax_spec.drafters.evidence import anticipate, from_odds
from jax_spec.drafters.growing import RECENT, Growing
from jax_spec.drafters.interface import Context, Sizes, Verdict
from jax_spec.drafters.successors import Successors, keys_of
from jax_spec.kernels.atoms import unroll
from jax_spec.kernels.attention import mask_bits
from jax_spec.kernels.native import on_cpu_path, repeat, when
from jax_spec.kernels.noise import scramble
from jax_spec.kernels.select import top_log_probs
from jax_spec.pytree import pick, put, pytree, static, take
from jax_spec.tree import Candidates, Frontier, Source
from jax_spec.tree.tree import MAX_NODES

T = TypeVar("T")

# What a hit on each pattern adds to a token's odds, by maximum likelihood on the greedy answers of
# two chat models. "" knows the common tokens, and "xx_" what followed a rejected sibling.
COPY_ODDS = {"x": 0.13, "xx": 1.3, "xxxx": 6.0, "xxxxxxxx": 8.0}
RECYCLED_ODDS = {"": 0.22, "xx_": 0.38, "x": 2.8, "xx": 2.3}  # times the token's probability
SUCCESSORS = 6
NEWEST_SHARE = 0.35  # of an entry, when the target predicts after the same pattern again
_RANGES = {"depth": (1, MAX_NODES), "width": (0, MAX_NODES), "table_size": (1, 2**24)}


@pytree
class LookupState:
    copies: Successors
    recycled: Successors
    indexed: Int32[Array, " slots"]  # how much of each text is in `copies`
    families: UInt32[Array, " slots"]  # so that siblings share their copies and strangers do not


def _fingerprint(state: decode.State, slots: Int32[Array, " n"]) -> UInt32[Array, " n"]:
    """Of each prompt."""
    probes, lengths = jnp.arange(32), take(state.prompt_lengths, slots)[:, None]
    positions = jnp.concatenate([lengths * probes // 32, lengths - 1 - probes], 1)
    sample = state.read(slots[:, None], positions).astype(jnp.uint32)
    return scramble(sample * 64 + jnp.arange(64, dtype=jnp.uint32)).sum(1, dtype=jnp.uint32)


def _fold_live(body: Callable[[T, Array], T], table: T, live: Array, most: int, requests: int) -> T:
    """Call `body(table, indices)` until `live` indices are covered. On a CPU it is called with a
    few at a time, so that a step of ten rows does not pay for the room of a prompt."""
    size = min(most, max(16, 2 * requests)) if on_cpu_path() else most

    def some(carry: tuple[Array, T]) -> tuple[Array, T]:
        return carry[0] + size, body(carry[1], carry[0] + jnp.arange(size))

    return repeat(lambda carry: carry[0] < live, some, (jnp.int32(0), table), 1)[1]


def texts_of_rows(verdict: Verdict, rows: Int32[Array, " m"]) -> Int32[Array, "m recent"]:
    """The text that ends in each of these rows of the batch."""
    batch = verdict.batch
    seq, positions, prefix, masks = take(
        (batch.seq, batch.positions, batch.prefix, batch.masks), rows
    )
    wanted = positions[:, None] + jnp.arange(1 - RECENT, 1)
    depths = wanted - prefix[:, None]
    ancestors = (jnp.cumsum(mask_bits(masks), 1)[:, None] <= depths[..., None]).sum(-1)
    known = verdict.decode.read(take(batch.sequences.slots, seq)[:, None], wanted)
    return jnp.where(depths > 0, pick(take(verdict.tree.tokens, seq), ancestors), known)


def _index(state: LookupState, verdict: Verdict, context: Context) -> LookupState:
    """Enter the text that is new since the last time."""
    text, slots, most = verdict.decode, verdict.batch.sequences.slots, 2 * context.rows
    (indexed, lengths) = take((state.indexed, text.lengths), slots)
    families = _fingerprint(text, slots)
    behind = jnp.where(slots >= 0, lengths - indexed, 0)
    counts = jnp.diff(jnp.minimum(jnp.cumsum(behind), most), prepend=0)
    owners = unroll(counts, most)

    def enter(copies: Successors, indices: Array) -> Successors:
        seq, offset = take(owners, indices)
        slot, start, family = take((slots, indexed, families), seq)
        spans = text.read(slot[:, None], (start + offset)[:, None] + jnp.arange(-RECENT, 1))
        keys = keys_of(spans[:, :-1], COPY_ODDS, family[:, None])
        return copies.store(seq >= 0, keys, spans[:, None, -1:], jnp.ones(()))

    return LookupState(
        _fold_live(enter, state.copies, counts.sum(), most, len(slots)),
        state.recycled,
        *put((state.indexed, state.families), slots, (indexed + counts, families)),
    )


def _recycle(table: Successors, verdict: Verdict, context: Context) -> Successors:
    batch, vocab = verdict.batch, verdict.decode.limits.vocab_size
    live = jnp.where(context.prices.cheapness > 0, batch.live_logits, 0)

    def enter(table: Successors, indices: Array) -> Successors:
        rows = jnp.where(indices < live, indices, -1)
        log_probs, tokens = top_log_probs(verdict.output.logits, rows, SUCCESSORS, vocab)
        keys = keys_of(texts_of_rows(verdict, take(batch.logit_rows, rows)), RECYCLED_ODDS)
        sound = (rows >= 0) & jnp.isfinite(log_probs[:, 0])
        return table.blend(sound, keys, tokens, jnp.exp(log_probs), NEWEST_SHARE)

    return _fold_live(enter, table, live, len(batch.logit_rows), len(context.slots))


@pytree
class Lookup(Growing):
    """Copies from the text so far, and recycles the target's earlier predictions."""

    depth: int = static(default=15)
    width: int = static(default=0)
    table_size: int = static(default=2**18)
    fanout = 8
    choices = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if not (type(size := getattr(self, name)) is int and low <= size <= high):
                raise ValueError(f"{name} must be an integer from {low} to {high}, not {size!r}")

    @property
    def prompt_gain(self) -> float:
        return 0.025

    def init(self, sizes: Sizes) -> LookupState:
        return LookupState(
            Successors.init(2 * self.table_size, 1),
            Successors.init(self.table_size, SUCCESSORS),
            jnp.zeros(sizes.layout.slots, jnp.int32),
            jnp.zeros(sizes.layout.slots, jnp.uint32),
        )

    def reset(self, state: LookupState, slots: Int32[Array, " n"]) -> LookupState:
        return replace(state, indexed=put(state.indexed, slots, 0))

    def commit(self, state: LookupState, verdict: Verdict, context: Context) -> LookupState:
        def learn(state: LookupState) -> LookupState:
            recycled = _recycle(state.recycled, verdict, context)
            return replace(_index(state, verdict, context), recycled=recycled)

        return when(context.prices.active, learn, state)

    def expand(
        self, state: LookupState, context: Context, frontier: Frontier
    ) -> tuple[LookupState, Candidates]:
        def consult(
            table: Successors, odds: dict[str, float], salt: Array | int, source: Source
        ) -> Candidates:
            tokens, probs = table.find(keys_of(frontier.recent, odds, salt))
            weighted = probs * np.array([*odds.values()], np.float32)[:, None]
            flat = (*probs.shape[:2], -1)
            return Candidates.of(tokens.reshape(flat), weighted.reshape(flat), source)

        family = take(state.families, context.slots)[:, None, None]
        copied = consult(state.copies, COPY_ODDS, family, Source.COPY)
        recycled = consult(state.recycled, RECYCLED_ODDS, 0, Source.RECYCLED)
        found = from_odds(copied.beside(recycled)).best(self.fanout)
        chances = anticipate(context, frontier.level, found.tokens, found.probs, sharpness=1)
        return state, replace(found, probs=chances)
