"""Beam search against a plain loop. tests/reference compares it with transformers."""

import jax
import numpy as np
import pytest
from support import log_softmax

from jax_spec import SamplingParams, decode
from jax_spec.decode import Status, beams

VOCAB, END = 9, 8
LIMITS = decode.Limits(vocab_size=VOCAB, max_len=64, num_beams=4)
GROUPS = np.int32([[5, 0, 7, 2], [1, 6, -1, -1], [8, 3, 4, -1]])

start, step, gather = jax.jit(beams.start), jax.jit(beams.step), jax.jit(beams.gather)


def search(table, prompts, params, steps=99):
    state = decode.init(9, LIMITS)
    state, pools = start(
        state, beams.init(state), GROUPS, decode.prepare(LIMITS, prompts, params, end_ids=[END])
    )
    for _ in range(steps):
        ids, lengths = np.asarray(state.ids), np.asarray(state.lengths)
        state, pools, moves = step(
            state, pools, table[ids[GROUPS, lengths[GROUPS] - 1], lengths[GROUPS] % 3], GROUPS
        )
        if Status.RUNNING not in moves.status.tolist():
            break
    found = jax.device_get(gather(state, pools, GROUPS))
    return [
        [
            (score, found.ids[i, j, len(prompt) : found.lengths[i, j]].tolist())
            for j, score in enumerate(found.scores[i])
            if score > -np.inf
        ]
        for i, prompt in enumerate(prompts)
    ]


def by_hand(table, prompt, params, steps=99):
    width, live, pool = params.num_beams, [(0.0, [])], []
    for length in range(1, min(steps, params.max_tokens) + 1):
        offers = []
        for rank, (total, tokens) in enumerate(live):
            text = prompt + tokens
            for token, value in enumerate(log_softmax(table[text[-1], len(text) % 3])):
                value *= params.repetition_penalty if token in text else 1
                if (*tokens[-1:], token) not in params.bad_words:
                    offers.append(
                        (
                            total + value + rank * params.beam_search_diversity_rate,
                            total + value,
                            [*tokens, token],
                        )
                    )
        offers = [
            (
                total,
                tokens,
                tokens[-1] == END
                or length == params.max_tokens
                or tuple(prompt + tokens)[-2:] in params.stop_words,
            )
            for _, total, tokens in sorted(offers, reverse=True)
        ]
        pool += [
            (total / length**params.length_penalty, tokens)
            for total, tokens, ends in offers[:width]
            if ends
        ]
        pool = sorted(pool, reverse=True)[:width]
        live = [(total, tokens) for total, tokens, ends in offers if not ends][:width]
        horizon = (
            params.max_tokens
            if params.early_stopping == "never" and params.length_penalty > 0
            else length
        )
        if not live or (
            len(pool) == width
            and (
                params.early_stopping is True
                or pool[-1][0] >= max(live)[0] / horizon**params.length_penalty
            )
        ):
            return pool
    return sorted(
        pool + [(total / length**params.length_penalty, tokens) for total, tokens in live],
        reverse=True,
    )[:width]


@pytest.mark.parametrize("seed", range(20))
def test_searches_of_mixed_widths_equal_a_loop(seed):
    rng = np.random.default_rng(seed)
    table, steps = np.float32(1.5 * rng.standard_normal((VOCAB, 3, VOCAB))), rng.choice([3, 99, 99])
    prompts = [
        rng.integers(END, size=size).tolist() for size in (1, 50, 4)
    ]  # the prompt must not count
    params = [
        SamplingParams(
            num_beams=width,
            max_tokens=int(rng.integers(4, 12)),
            length_penalty=rng.choice([-0.5, 0, 1, 2]),
            early_stopping=[True, False, "never"][rng.integers(3)],
            beam_search_diversity_rate=rng.choice([0, 0.4]),
            repetition_penalty=rng.choice([1, 1.5]),
            bad_words=rng.integers(END, size=(5, 2)).tolist(),
            stop_words=rng.integers(END, size=(2, 2)).tolist(),
        )
        for width in (4, 2, 3)
    ]
    for found, prompt, one in zip(
        search(table, prompts, params, steps), prompts, params, strict=True
    ):
        expected = by_hand(table, prompt, one, steps)
        np.testing.assert_allclose(
            [score for score, _ in found], [score for score, _ in expected], rtol=1e-5
        )
        assert found[0][1] in [
            tokens for score, tokens in expected if score > expected[0][0] - 1e-5
        ]


def test_a_search_wider_than_the_limit_is_refused():
    state = decode.init(9, LIMITS)
    with pytest.raises(ValueError, match="num_beams"):
        beams.start(
            state,
            beams.init(state),
            np.arange(5)[None],
            decode.prepare(LIMITS, [[0]], SamplingParams()),
        )
