"""The jitted programs of the Engine. Each takes the weights and a state, and returns the next."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from jax_spec import decode, ragged, speculate, verify
from jax_spec.decode import beams
from jax_spec.decode.token import temper, token_log_probs
from jax_spec.drafters import Costs, Drafter
from jax_spec.kernels.cache import reserve
from jax_spec.kernels.native import repeat
from jax_spec.kernels.select import top_log_probs
from jax_spec.models import Decoder
from jax_spec.pytree import only, pick, put, pytree, take
from jax_spec.ragged import BLOCK, KVCache
from jax_spec.speculate import Slots, State

MOST_STEPS = 8  # in one dispatch

Tables = Int32[Array, "slots table"]


ExpertCounts = Int32[Array, "layers experts"] | None


@dataclass(frozen=True, kw_only=True)
class Shape:
    """All that is static in the state."""

    slots: int
    limits: decode.Limits
    tree_size: int
    rule: verify.Rule
    blocks: int
    token_budget: int
    keeps_logits: bool  # room for a whole pass of them, which costs only as far as it is used
    experimental_kernels: bool


@pytree
class Weights:
    model: Decoder
    drafter: Drafter
    costs: Costs | None
    processor: decode.Processor | None


@pytree
class Report:
    emitted: decode.Emitted  # stacked by step
    seen: Int32[Array, " n"]
    drafted: Int32[Array, "sources depth"]
    accepted: Int32[Array, "sources depth"]
    expert_counts: ExpertCounts
    failed: Bool[Array, ""]


@pytree
class SearchReport:
    moves: beams.Moves
    seen: Int32[Array, " n"]
    expert_counts: ExpertCounts


@pytree
class ScoreReport:
    log_probs: Float32[Array, " rows"]  # of the token after each row
    counts: Int32[Array, " n"]  # rows per text
    expert_counts: ExpertCounts


def init(weights: Weights, nothing: None, *, shape: Shape) -> tuple[State, None]:
    text = decode.init(shape.slots, shape.limits, weights.processor)
    sizes = {"tree_size": shape.tree_size, "blocks": shape.blocks}
    state = speculate.init(weights.model, weights.drafter, text, rule=shape.rule, **sizes)
    if shape.keeps_logits:
        state = replace(
            state, logits=reserve((shape.token_budget, shape.limits.vocab_size), jnp.float32)
        )
    return state, None


def enter(
    weights: Weights,
    state: State,
    slots: Slots,
    keys: UInt32[Array, "n 2"],
    request: decode.Requests,
) -> tuple[State, None]:
    """Set up samples of one request, which differ in their keys alone."""
    samples = take(request, jnp.zeros_like(slots))
    samples = replace(samples, settings=replace(samples.settings, key=keys))
    return replace(state, decode=decode.setup(state.decode, slots, samples)), None


def rewind(weights: Weights, state: State, slots: Slots, seen: Slots) -> tuple[State, None]:
    return speculate.rewind(weights.drafter, state, slots, seen), None


def copy_blocks(
    weights: Weights, state: State, sources: Slots, targets: Slots
) -> tuple[State, None]:
    return replace(state, cache=state.cache.copy_blocks(sources, targets)), None


def sample(
    weights: Weights,
    state: State,
    slots: Slots,
    tables: Tables,
    steps: Int32[Array, ""],
    *,
    rows: int,
    most: int,
) -> tuple[State, Report]:
    """Up to `steps` speculative steps. They stop to refill slots once an eighth have ended."""
    Carry = tuple[State, Array, speculate.Info]

    def step(state: State, slots: Slots) -> tuple[State, speculate.Info]:
        return speculate.step(
            weights.model, weights.drafter, state, slots, rows=rows, costs=weights.costs
        )

    def unfinished(carry: Carry) -> Array:
        state, done, _ = carry
        ended = (state.decode.running(slots) != slots).sum()
        return (done < steps) & (8 * ended < (slots >= 0).sum())

    def once(carry: Carry) -> Carry:
        state, done, infos = carry
        state, info = traced_once(state, only(done < steps, slots))
        return state, done + 1, put(infos, done, info)

    state, traced_once = replace(state, tables=tables), jax.jit(step)
    blank = jax.tree.map(
        lambda x: jnp.zeros((most, *x.shape), x.dtype), traced_once.eval_shape(state, slots)[1]
    )
    state, _, infos = repeat(unfinished, once, (state, jnp.int32(0), blank), most)
    workspace = weights.drafter.workspace(state.draft)
    failed = state.failed | (workspace is not None and workspace.status != 0)
    drafted, accepted, counts = jax.tree.map(
        lambda x: x.sum(0), (infos.drafted, infos.accepted, infos.expert_counts)
    )
    return state, Report(infos.emitted, take(state.seen, slots), drafted, accepted, counts, failed)


Search = tuple[State, beams.Beams]


def init_search(weights: Weights, state: State) -> tuple[Search, None]:
    return (state, beams.init(state.decode)), None


def start_search(
    weights: Weights, search: Search, groups: beams.Groups, requests: decode.Requests
) -> tuple[Search, None]:
    state, pools = search
    text, pools = beams.start(state.decode, pools, groups, requests)
    return (replace(state, decode=text), pools), None


def search(
    weights: Weights, search: Search, groups: beams.Groups, tables: Tables, *, rows: int
) -> tuple[Search, SearchReport]:
    """One pass for several beam searches: a prompt chunk, or a token for every beam."""
    state, pools = replace(search[0], tables=tables), search[1]
    # Padded to the widest search, the beams may need more logits than the state has room for.
    batch, _ = speculate.schedule(weights.model, replace(state, logits=None), groups.ravel(), rows)
    sequences = batch.sequences
    cache, output = weights.model.forward(state.cache, batch)
    scored = only(sequences.n_nodes.reshape(groups.shape)[:, :1] > 0, groups)
    text, pools, moves = beams.step(
        state.decode, pools, output.logits, scored, sequences.logit_starts
    )
    seen = pick((sequences.seen + sequences.n_tokens).reshape(groups.shape), jnp.zeros_like(groups))
    state = replace(state, decode=text, cache=cache, seen=put(state.seen, groups, seen))
    return (state, pools), SearchReport(moves, seen[:, 0], output.expert_counts)


def hypotheses(
    weights: Weights, search: Search, groups: beams.Groups
) -> tuple[Search, beams.Hypotheses]:
    return search, beams.gather(search[0].decode, search[1], groups)


def score(
    weights: Weights, state: State, slots: Slots, tables: Tables, *, rows: int
) -> tuple[State, ScoreReport]:
    """Read on in each text, with logits for every row."""
    text, seen = state.decode, take(state.seen, slots)
    counts = ragged.split_fuse(jnp.where(slots >= 0, take(text.lengths, slots) - 1 - seen, 0), rows)
    batch = ragged.pack_chunks(
        slots, take(tables, slots), seen, counts, counts, text.ids, rows=rows, logit_rows=rows
    )
    cache, output = weights.model.forward(state.cache, batch)

    owners = only(batch.seq >= 0, take(slots, batch.seq))
    processed = temper(
        text, output.logits, only(take(text.settings.processed_logprobs, owners), owners)
    )
    following, index = text.read(owners, batch.positions + 1), jnp.arange(rows, dtype=jnp.int32)
    # `temper` has left the raw rows as they were, so one array serves as both.
    log_probs = token_log_probs(text, processed.scores, index, processed.scores, owners, following)
    state = replace(state, cache=cache, seen=put(state.seen, slots, seen + counts))
    return state, ScoreReport(log_probs, counts, output.expert_counts)


def init_rehearsal(weights: Weights, nothing: None, *, most: int) -> tuple[KVCache, None]:
    return weights.model.init_cache(ragged.Layout(1, most, most // BLOCK + 1)), None


def rehearse(
    weights: Weights, cache: KVCache, rows: Int32[Array, ""], *, most: int
) -> tuple[KVCache, Float32[Array, "most 1"]]:
    """A pass over arbitrary tokens, with what a drafter does to their logits. For timing."""
    vocab, counts, index = weights.model.config.vocab_size, rows[None], jnp.arange(most)
    zero, table = jnp.zeros_like(counts), jnp.arange(cache.keys.shape[1])[None]
    ids = index[None] * 7919 % vocab
    batch = ragged.pack_chunks(zero, table, zero, counts, counts, ids, rows=most, logit_rows=most)
    cache, output = weights.model.forward(cache, batch)
    return cache, top_log_probs(output.logits, only(index < rows, index), 1, vocab)[0]
