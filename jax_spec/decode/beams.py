"""Beam search, with transformers' meaning of every setting.

A search of width W occupies any W slots of the decode state, one per beam, each set up with the
same request. Rows move with their beams, so penalties, bans and stops see ordinary histories.
Each of those slots also holds one entry of the search's pool of finished hypotheses.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from jax_spec.decode.settings import EARLY_STOPPING, Requests
from jax_spec.decode.state import State, Status, setup, write
from jax_spec.decode.token import advance, apply_rules, status_after
from jax_spec.decode.walk import publish
from jax_spec.kernels.select import Logits, log_sum_exp, read_rows, top_k
from jax_spec.pytree import only, pick, put, pytree, take

Groups = Int32[Array, "n width"]  # each search's slots, padded with -1


@pytree
class Hypotheses:
    """Whole sequences, prompt included. One with a score of -inf does not exist."""

    ids: Int32[Array, "... max_len"]
    log_probs: Float32[Array, "... max_len"]
    lengths: Int32[Array, "..."]
    scores: Float32[Array, "..."]  # the total, over generated length ** length_penalty
    status: Int32[Array, "..."]


@pytree
class Beams:
    """The search's own state, by slot."""

    totals: Float32[Array, " slots"]  # processed log-probs of the live beams; -inf for none
    pool: Hypotheses


@pytree
class Moves:
    """Beam j now continues beam `parents[j]` with `tokens[j]`; both are -1 for no beam."""

    tokens: Int32[Array, "n width"]
    parents: Int32[Array, "n width"]
    status: Int32[Array, " n"]


def init(state: State) -> Beams:
    """Empty pools of finished beams, one for each slot of `state`."""
    nothing = jnp.full(state.lengths.shape, -jnp.inf, jnp.float32)
    like = state.ids, state.log_probs, state.lengths, state.status
    ids, log_probs, lengths, status = map(jnp.zeros_like, like)
    return Beams(nothing, Hypotheses(ids, log_probs, lengths, nothing.copy(), status))


def start(state: State, beams: Beams, groups: Groups, requests: Requests) -> tuple[State, Beams]:
    """Begin one search per request. Only its first beam is live, so the prompt is read once."""
    groups = jnp.asarray(groups)
    n, width = groups.shape
    if width > state.limits.num_beams:
        raise ValueError(
            f"num_beams needs room for {width}, and the limit is {state.limits.num_beams}"
        )
    state = setup(
        state, groups.ravel(), jax.tree.map(lambda leaf: jnp.repeat(leaf, width, 0), requests)
    )
    state = write(state, groups[:, 1:], status=jnp.int32(Status.IDLE))
    totals = put(beams.totals, groups, jnp.full((n, width), -jnp.inf).at[:, 0].set(0))
    return state, Beams(
        totals, replace(beams.pool, scores=put(beams.pool.scores, groups, -jnp.inf))
    )


def _normalized(
    state: State, groups: Groups, totals: Array, generated: Int32[Array, " n"]
) -> Array:
    penalty = take(state.settings.length_penalty, groups[:, 0])
    return totals / (jnp.maximum(generated, 1) ** penalty)[:, None]


def _as_hypotheses(state: State, slots: Groups, scores: Float32[Array, "n width"]) -> Hypotheses:
    ids, log_probs, lengths, status = take(
        (state.ids, state.log_probs, state.lengths, state.status), slots
    )
    return Hypotheses(ids, log_probs, lengths, scores, status)


def _best(pool: Hypotheses, groups: Groups, offered: Hypotheses) -> Hypotheses:
    """The best of a search's pool and the offered hypotheses, as many as it has beams."""
    held = take(pool, groups)
    held = replace(held, scores=jnp.where(groups >= 0, held.scores, -jnp.inf))
    both = jax.tree.map(lambda a, b: jnp.concatenate([a, b], 1), held, offered)
    scores, order = lax.top_k(both.scores, groups.shape[1])
    return replace(pick(both, order), scores=jnp.where(groups >= 0, scores, -jnp.inf))


@pytree
class _Offers:
    parents: Int32[Array, "n m"]
    tokens: Int32[Array, "n m"]
    totals: Float32[Array, "n m"]
    log_probs: Float32[Array, "n m"]  # as reported, which is raw by default
    status: Int32[Array, "n m"]


def _offer(
    state: State, beams: Beams, logits: Logits, live: Groups, rows: Array
) -> tuple[_Offers, Array]:
    """Every live beam's best continuations, and whether a search has met NaN."""
    (n, width), limits, slots = live.shape, state.limits, live.ravel()
    rows, index = only(slots >= 0, rows.ravel()), jnp.arange(n * width, dtype=jnp.int32)
    raw = read_rows(logits, rows, limits.vocab_size)
    raw -= log_sum_exp(logits, rows, vocab_size=limits.vocab_size)[:, None]
    scores = apply_rules(state, raw, slots, index)
    # Enough that `width` go on even if every way of stopping is among the best.
    k = width + limits.stop_token_ids + limits.stop_words
    values, tokens = top_k(scores, only(slots >= 0, index), k=k, vocab_size=limits.vocab_size)
    reported = jnp.where(
        take(state.settings.processed_logprobs, slots)[:, None], values, pick(raw, tokens)
    )
    fields = (
        jnp.broadcast_to(index[:, None] % width, tokens.shape),
        tokens,
        take(beams.totals, slots)[:, None] + values,
        reported,
        status_after(state, slots, tokens),
    )
    broken = (slots >= 0) & ~(scores < jnp.inf).all(1)
    return _Offers(*(field.reshape(n, -1) for field in fields)), broken.reshape(n, width).any(1)


def _can_improve(
    state: State, groups: Groups, totals: Array, pool: Hypotheses, generated: Array
) -> Array:
    settings = take(state.settings, groups[:, 0])
    longest = jnp.minimum(
        settings.max_tokens, state.limits.max_len - take(state.prompt_lengths, groups[:, 0])
    )
    patient = (settings.early_stopping == EARLY_STOPPING["never"]) & (settings.length_penalty > 0)
    hope = _normalized(state, groups, totals, jnp.where(patient, longest, generated)).max(1)
    worst = pool.scores.min(1, where=groups >= 0, initial=jnp.inf)
    content = (settings.early_stopping == EARLY_STOPPING[True]) & (worst > -jnp.inf)
    return (hope > worst) & ~content


def step(
    state: State,
    beams: Beams,
    logits: Logits,
    groups: Groups,
    rows: Int32[Array, "n width"] | None = None,
) -> tuple[State, Beams, Moves]:
    """Extend each search by a token. Beam (i, j) reads `logits[rows[i, j]]`, or in order."""
    groups = jnp.asarray(groups)
    n, width = groups.shape
    rows = jnp.arange(n * width, dtype=jnp.int32) if rows is None else rows
    live = state.running(groups)
    earlier = jnp.where(groups[:, 0] >= 0, take(state.status, groups[:, 0]), Status.IDLE)
    groups = only(live[:, :1] >= 0, groups)
    generated = take(state.generated, groups[:, 0]) + 1

    offers, broken = _offer(state, beams, logits.reshape(-1, logits.shape[-1]), live, rows)
    ranks = offers.totals + take(state.settings.diversity_rate, groups[:, :1]) * offers.parents

    def leaders(ranks: Array) -> _Offers:
        best, order = lax.top_k(ranks, width)
        chosen = pick(offers, order)
        return replace(
            chosen, totals=jnp.where((groups >= 0) & (best > -jnp.inf), chosen.totals, -jnp.inf)
        )

    # Only an ending that ranks among the first `width` offers enters the pool.
    ended = leaders(ranks)
    scores = _normalized(
        state, groups, jnp.where(ended.status == Status.RUNNING, -jnp.inf, ended.totals), generated
    )
    before = _as_hypotheses(state, pick(groups, ended.parents), scores)
    at_end = jnp.arange(state.limits.max_len) == before.lengths[..., None]
    ids = jnp.where(at_end, ended.tokens[..., None], before.ids)
    log_probs = jnp.where(at_end, ended.log_probs[..., None], before.log_probs)
    pool = _best(
        beams.pool, groups, Hypotheses(ids, log_probs, before.lengths + 1, scores, ended.status)
    )

    going = leaders(jnp.where(offers.status == Status.RUNNING, ranks, -jnp.inf))
    improvable = _can_improve(state, groups, going.totals, pool, generated) & ~broken
    alive = (going.totals > -jnp.inf) & improvable[:, None]
    inherited = "ids", "log_probs", "lengths", "cum_log_probs", "processor_state"
    sources, slots = pick(groups, going.parents), only(alive, groups).ravel()
    state = write(
        state,
        only(alive, groups),
        **{name: take(getattr(state, name), sources) for name in inherited},
    )
    state = advance(state, slots, going.tokens.ravel(), going.log_probs.ravel())
    state, tokens = publish(state, slots, jnp.ones_like(slots), 1)

    status = jnp.where(pool.scores[:, 0] > -jnp.inf, pool.status[:, 0], Status.ALL_BANNED)
    status = jnp.where(broken, Status.NOT_A_NUMBER, jnp.where(improvable, Status.RUNNING, status))
    resting = jnp.where(improvable, Status.IDLE, status).astype(jnp.int32)
    state = write(state, only(~alive, groups), status=resting[:, None])
    beams = put(beams, groups, Beams(jnp.where(alive, going.totals, -jnp.inf), pool))
    status = jnp.where(groups[:, 0] >= 0, status, earlier).astype(jnp.int32)
    return state, beams, Moves(tokens.reshape(n, width), only(alive, going.parents), status)


def gather(state: State, beams: Beams, groups: Groups) -> Hypotheses:
    """Each search's results, best first. Beams that are still live compete with the pool."""
    groups = jnp.asarray(groups)
    totals = jnp.where(groups >= 0, take(beams.totals, groups), -jnp.inf)
    scores = _normalized(state, groups, totals, take(state.generated, groups[:, 0]))
    return _best(beams.pool, groups, _as_hypotheses(state, groups, scores))
