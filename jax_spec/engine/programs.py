"""The jitted programs of the Engine. Each takes the weights and a state, and returns the next."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from jax_spec import decode, ragged, speculate
from jax_spec.decode import beams
from jax_spec.decode.token import temper, token_log_probs
from jax_spec.drafters import Drafter
from jax_spec.kernels.native import repeat
from jax_spec.models import Decoder
from jax_spec.pytree import only, pick, put, pytree, take
from jax_spec.speculate import Costs, Slots, State

MOST_STEPS = 8  # in one dispatch

Tables = Int32[Array, "slots table"]


@pytree
class Weights:
    model: Decoder
    drafter: Drafter
    costs: Costs


@pytree
class Report:
    """Several steps' `Emitted`, stacked."""

    emitted: decode.Emitted
    status: Int32[Array, " n"]
    seen: Int32[Array, " n"]
    drafted: Int32[Array, "sources depth"]
    accepted: Int32[Array, "sources depth"]


def enter(
    weights: Weights, state: State, slots: Slots, requests: decode.Requests
) -> tuple[State, None]:
    return replace(state, decode=decode.setup(state.decode, slots, requests)), None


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
    """Up to `steps` speculative steps. A request that ends cuts them short, to have its slot refilled."""
    Carry = tuple[State, Array, speculate.Info]

    def step(state: State, slots: Slots) -> tuple[State, speculate.Info]:
        return speculate.step(
            weights.model, weights.drafter, state, slots, rows=rows, costs=weights.costs
        )

    def unfinished(carry: Carry) -> Array:
        state, done, _ = carry
        return (done < steps) & (state.decode.running(slots) == slots).all()

    def once(carry: Carry) -> Carry:
        state, done, infos = carry
        state, info = traced_once(state, only(done < steps, slots))
        return state, done + 1, put(infos, done, info)

    state, traced_once = replace(state, tables=tables), jax.jit(step)
    blank = jax.tree.map(
        lambda x: jnp.zeros((most, *x.shape), x.dtype), traced_once.eval_shape(state, slots)[1]
    )
    state, _, infos = repeat(unfinished, once, (state, jnp.int32(0), blank), most)
    status, seen = take((state.decode.status, state.seen), slots)
    return state, Report(infos.emitted, status, seen, infos.drafted.sum(0), infos.accepted.sum(0))


Search = tuple[State, beams.Beams]


def start_search(
    weights: Weights, search: Search, groups: beams.Groups, requests: decode.Requests
) -> tuple[Search, None]:
    state, pools = search
    text, pools = beams.start(state.decode, pools, groups, requests)
    return (replace(state, decode=text), pools), None


def search(
    weights: Weights, search: Search, groups: beams.Groups, tables: Tables, *, rows: int
) -> tuple[Search, tuple[beams.Moves, Array]]:
    """One pass for several beam searches: a prompt chunk, or a token for every beam."""
    state, pools = replace(search[0], tables=tables), search[1]
    batch, _ = speculate.schedule(weights.model, state, groups.ravel(), rows, Costs.flat())
    sequences = batch.sequences
    cache, output = weights.model.forward(state.cache, batch)
    scored = only(sequences.n_nodes.reshape(groups.shape)[:, :1] > 0, groups)
    text, pools, moves = beams.step(
        state.decode, pools, output.logits, scored, sequences.logit_starts
    )
    seen = pick((sequences.seen + sequences.n_tokens).reshape(groups.shape), jnp.zeros_like(groups))
    state = replace(state, decode=text, cache=cache, seen=put(state.seen, groups, seen))
    return (state, pools), (moves, seen[:, 0])


def hypotheses(
    weights: Weights, search: Search, groups: beams.Groups
) -> tuple[Search, beams.Hypotheses]:
    return search, beams.gather(search[0].decode, search[1], groups)


def score(
    weights: Weights, state: State, slots: Slots, tables: Tables, *, rows: int
) -> tuple[State, tuple[Float32[Array, " rows"], Slots]]:
    """Read on in each text. Returns each row's log-prob of the token after it, and rows per text."""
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
    return replace(state, cache=cache, seen=put(state.seen, slots, seen + counts)), (
        log_probs,
        counts,
    )
