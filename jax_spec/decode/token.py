"""Decoding one token: `process`, `choose`, `advance`. Every feature is written once, here.

Row i of a call belongs to `slots[i]`, and a row whose slot is -1 is skipped.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from jax_spec.decode.state import State, Status, write
from jax_spec.kernels import noise
from jax_spec.kernels.penalties import penalize
from jax_spec.kernels.sampling import NO_TOKEN, Scores, draw, truncate
from jax_spec.kernels.select import Logits, log_sum_exp, top_log_probs
from jax_spec.pytree import only, pytree, take

Slots = Int32[Array, " n"]
Tokens = Int32[Array, " n"]


@pytree
class Distribution:
    """What a token is drawn from: softmax(scores), or their mode where `greedy`."""

    scores: Scores
    greedy: Bool[Array, " n"]


def _completions(
    words: Int32[Array, "n count length"], before: Int32[Array, "n length-1"]
) -> Int32[Array, "n count"]:
    """The token that would complete each word after the text `before`, or -1."""
    starts = words[..., :-1]
    return only(((starts < 0) | (starts == before[:, None])).all(-1), words[..., -1])


def stop_word_endings(state: State, slots: Slots) -> Int32[Array, "n stop_words"]:
    return _completions(
        take(state.settings.stop_words, slots), state.recent(slots, state.limits.word_length - 1)
    )


def _edits(state: State, slots: Slots) -> tuple[Int32[Array, "n edits"], Float32[Array, "n edits"]]:
    """The biases and bans that apply next, as tokens and what to add to their logits."""
    limits, generated = state.limits, take(state.generated, slots)[:, None]
    too_short = generated < take(state.settings.min_tokens, slots)[:, None]

    def collect() -> tuple[Array, Array]:
        settings, back = take(state.settings, slots), limits.word_length - 1
        output = only(jnp.arange(back, 0, -1) <= generated, state.recent(slots, back))
        banned = [
            _completions(settings.bad_words, output),
            only(too_short, settings.stop_token_ids),
        ]
        tokens = jnp.concatenate([settings.bias_ids, *banned], 1)
        return tokens, jnp.full(tokens.shape, -jnp.inf).at[:, : limits.logit_bias].set(
            settings.biases
        )

    shape = len(slots), limits.logit_bias + limits.bad_words + limits.stop_token_ids
    firsts = jnp.concatenate(
        [state.settings.bias_ids[:, :1], state.settings.bad_words[:, :1, -1]], 1
    )
    used = (slots >= 0) & (too_short[:, 0] | take((firsts >= 0).any(1), slots))
    return lax.cond(used.any(), collect, lambda: (jnp.full(shape, -1), jnp.zeros(shape)))


def apply_rules(state: State, logits: Logits, slots: Slots, rows: Int32[Array, " n"]) -> Scores:
    """Bias, bans, penalties and the user's processor."""
    settings = take(state.settings, slots)
    scores = penalize(
        logits,
        only(slots >= 0, rows),
        state.ids,
        slots,
        take(state.lengths, slots),
        take(state.prompt_lengths, slots),
        settings.repetition_penalty,
        settings.presence_penalty,
        settings.frequency_penalty,
        settings.no_repeat_ngram_size,
        *_edits(state, slots),
        vocab_size=state.limits.vocab_size,
    )
    if state.processor is None:
        return scores
    return jax.vmap(state.processor.process)(take(state.processor_state, slots), scores).astype(
        jnp.float32
    )


def temper(state: State, scores: Scores, slots: Slots) -> Distribution:
    """Temperature, then min-p, top-k and top-p."""
    settings, top_p = take((state.settings, state.top_p), slots)
    live = (slots >= 0) & ~settings.greedy
    kept = truncate(scores, live, settings.temperature, settings.top_k, top_p, settings.min_p)
    return Distribution(kept, settings.greedy)


def process(
    state: State, logits: Logits, slots: Slots, rows: Int32[Array, " n"] | None = None
) -> Distribution:
    """Turn logits and history into distributions. Request i reads `logits[rows[i]]`."""
    rows = jnp.arange(len(slots), dtype=jnp.int32) if rows is None else rows
    return temper(state, apply_rules(state, logits, slots, rows), slots)


def position_keys(
    state: State, slots: Slots, ahead: Int32[Array, ""] | int = 0
) -> UInt32[Array, "n 2"]:
    """The keys of the noise that picks the next token, or the one `ahead` places after it."""
    return noise.fold(take(state.settings.key, slots), take(state.lengths, slots) + ahead)


def choose(
    state: State, distribution: Distribution, slots: Slots, ahead: Int32[Array, ""] | int = 0
) -> Tokens:
    """Draw by Gumbel-max. A negative result is a failure, which `advance` records."""
    keys = position_keys(state, slots, ahead)
    return draw(distribution.scores, slots >= 0, distribution.greedy, keys)


def _sources(
    state: State, logits: Logits, rows: Array, scores: Scores, slots: Slots
) -> list[tuple[Array, Array]]:
    """The raw logits and the processed scores, each with the rows that report from it."""
    processed = take(state.settings.processed_logprobs, slots)
    return [
        (logits, only((slots >= 0) & ~processed, rows)),
        (scores, only((slots >= 0) & processed, jnp.arange(len(slots), dtype=jnp.int32))),
    ]


def token_log_probs(
    state: State,
    logits: Logits,
    rows: Int32[Array, " n"],
    scores: Scores,
    slots: Slots,
    tokens: Tokens,
) -> Float32[Array, " n"]:
    """Each token's log-prob, raw or processed as its request asks."""
    result = jnp.zeros(len(slots))
    for table, index in _sources(state, logits, rows, scores, slots):
        total = log_sum_exp(table, index, vocab_size=state.limits.vocab_size)
        result = jnp.where(index >= 0, table[index, tokens].astype(jnp.float32) - total, result)
    return result


def likeliest(
    state: State, logits: Logits, rows: Int32[Array, " n"], scores: Scores, slots: Slots
) -> tuple[Float32[Array, "n logprobs"], Int32[Array, "n logprobs"]]:
    """The top log-probs and their tokens, as many as each request asks for, then -inf and -1."""
    limits, counts = state.limits, take(state.settings.logprobs, slots)
    shape = len(slots), limits.logprobs
    nothing = jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32)
    if not limits.logprobs:
        return nothing

    def find() -> tuple[Array, Array]:
        values, tokens = nothing
        for table, index in _sources(state, logits, rows, scores, only(counts > 0, slots)):
            top, ids = top_log_probs(table, index, limits.logprobs, limits.vocab_size)
            wanted = (index >= 0)[:, None] & (jnp.arange(limits.logprobs) < counts[:, None])
            values, tokens = jnp.where(wanted, top, values), jnp.where(wanted, ids, tokens)
        return values, tokens

    return lax.cond(((slots >= 0) & (counts > 0)).any(), find, lambda: nothing)


def status_after(state: State, slots: Slots, tokens: Int32[Array, "n m"]) -> Int32[Array, "n m"]:
    """The status that each request would have after each of these tokens."""
    settings, generated, remaining = take((state.settings, state.generated, state.remaining), slots)

    def among(endings: Int32[Array, "n endings"]) -> Bool[Array, "n m"]:
        return (tokens[..., None] == endings[:, None]).any(-1)

    outcomes = {
        Status.ALL_BANNED: tokens == NO_TOKEN,
        Status.NOT_A_NUMBER: tokens < 0,
        Status.END_ID: among(settings.stop_token_ids),
        Status.STOP_WORD: among(stop_word_endings(state, slots))
        & (generated >= settings.min_tokens)[:, None],
        Status.LENGTH: (remaining <= 1)[:, None],
    }
    status = jnp.full(tokens.shape, Status.RUNNING, jnp.int32)
    for outcome, applies in reversed(outcomes.items()):
        status = jnp.where(applies, jnp.int32(outcome), status)
    return status


def advance(state: State, slots: Slots, tokens: Tokens, log_probs: Float32[Array, " n"]) -> State:
    """Append the tokens, and see whether their requests stop."""
    status = status_after(state, slots, tokens[:, None])[:, 0]
    state = write(state, slots, status=status)
    # By way of `status`, which has read `ids`: XLA copies an array that it may write before a read.
    slots = only(status <= Status.LENGTH, slots)
    settings, lengths, top_p, total = take(
        (state.settings, state.lengths, state.top_p, state.cum_log_probs), slots
    )
    decayed = jnp.maximum(top_p * settings.top_p_decay, jnp.minimum(top_p, settings.top_p_min))
    top_p = jnp.where(tokens == settings.top_p_reset_id, settings.top_p, decayed)
    state = write(state, slots, lengths=lengths + 1, top_p=top_p, cum_log_probs=total + log_probs)
    if state.processor:
        moved = jax.vmap(state.processor.advance)(take(state.processor_state, slots), tokens)
        state = write(state, slots, processor_state=moved)
    skip = {"mode": "drop", "wrap_negative_indices": False}
    ids = state.ids.at[slots, lengths].set(tokens, **skip)  # type: ignore[arg-type]
    tiled = state.tiled_log_probs.at[lengths, slots].set(log_probs, **skip)  # type: ignore[arg-type]
    return replace(state, ids=ids, tiled_log_probs=tiled)
