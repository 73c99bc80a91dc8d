"""Nothing but the request decides its output, to the last bit."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from support import exactly, no_compilation, random_prompts, small_engine, tiny

from jax_spec import Engine, SamplingParams, kernels
from jax_spec.checks import Oracle

MIXED = [
    SamplingParams(temperature=0, max_tokens=50),
    SamplingParams(seed=1, temperature=0.6, top_k=20, top_p=0.9, max_tokens=40, n=2),
    SamplingParams(
        temperature=0,
        max_tokens=30,
        repetition_penalty=1.1,
        frequency_penalty=0.1,
        logit_bias={3: 2.0},
    ),
    SamplingParams(
        seed=2,
        temperature=0.4,
        min_p=0.05,
        no_repeat_ngram_size=5,
        logprobs_mode="processed_logprobs",
        max_tokens=None,
    ),
    SamplingParams(num_beams=3, n=2, max_tokens=20),
] * 3
PROMPTS = random_prompts(np.random.default_rng(0), len(MIXED), longest=90)
TIGHT = 12 * 3 * 2 * 2 * 16 * 16 * 2  # bytes of 12 blocks


@pytest.fixture(scope="module")
def expected(plain):
    """Each alone, with no drafter and no prefix cache."""
    return [
        exactly(plain.generate([prompt], params))
        for prompt, params in zip(PROMPTS, MIXED, strict=True)
    ]


def joined(results):
    return [completion for result in results for completion in result]


def test_speculation_in_a_batch_cold_and_warm(lookup, expected):
    for _ in "cold", "warm":
        completions = lookup.generate(PROMPTS, MIXED)
        assert exactly(completions) == joined(expected)
    assert sum(out.steps for out in completions) < 0.8 * sum(
        len(out.token_ids) for out in completions
    )
    assert lookup.stats.cached_tokens


def test_speculation_alone_on_each_instruction_set(isa, plain, folder):
    speculative = small_engine(folder)
    for prompt, params in zip(PROMPTS[:4], MIXED, strict=False):
        assert exactly(speculative.generate([prompt], params)) == exactly(
            plain.generate([prompt], params)
        )


def test_small_chunks_preemption_and_any_arrival_order(folder, expected, rng):
    engine, requests = small_engine(folder, token_budget=9, cache_bytes=TIGHT), {}
    for index in rng.permutation(len(PROMPTS)):
        requests[index] = engine.add(PROMPTS[index], MIXED[index])
        for _ in range(rng.integers(4)):
            engine.step()
    while engine.busy:
        engine.step()
    assert [exactly(requests[index].completions) for index in sorted(requests)] == expected
    assert engine.stats.preemptions


def test_the_largest_bucket_and_trees_that_follow_costs(folder, expected):
    engine = small_engine(folder, slots=64, token_budget=256, tree_size=None)
    sampled = [i for i, params in enumerate(MIXED) if params.num_beams == 1] * 4
    completions = engine.generate([PROMPTS[i] for i in sampled], [MIXED[i] for i in sampled])
    assert exactly(completions) == joined(expected[i] for i in sampled)


def test_a_seeded_request_ignores_unseeded_neighbours(lookup, expected):
    first, second, *seeded = lookup.generate(
        [PROMPTS[1]] * 3,
        [SamplingParams(max_tokens=30, temperature=2, ignore_eos=True)] * 2 + [MIXED[1]],
    )
    assert exactly(seeded) == expected[1]
    assert first.token_ids != second.token_ids
    assert seeded[0].token_ids != seeded[1].token_ids


def test_the_engines_seed_repeats_unseeded_requests(folder):
    runs = [exactly(small_engine(folder, seed=seed).generate([[1], [1]])) for seed in (0, 0, 1)]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.7, "top_k": 30, "top_p": 0.9, "logprobs_mode": "processed_logprobs"}],
)
def test_score_equals_generate_bit_for_bit(lookup, settings):
    completions = lookup.generate(PROMPTS[:6], SamplingParams(seed=4, max_tokens=None, **settings))
    scores = lookup.score(
        [out.prompt_token_ids + out.token_ids for out in completions] + [[5]], **settings
    )
    assert [
        row[len(out.prompt_token_ids) - 1 :] for row, out in zip(scores, completions, strict=False)
    ] == [out.logprobs for out in completions]
    assert scores[-1] == []


def test_new_settings_lengths_and_weights_compile_nothing(lookup):
    for prompts in PROMPTS[:1], PROMPTS[:3]:
        lookup.generate(prompts)
    weights = lookup.params
    lookup.update_weights(weights)
    with no_compilation():
        lookup.generate(PROMPTS[3:7], MIXED[:4])
        lookup.update_weights(weights)
        lookup.sleep()
        lookup.wake()
        list(lookup.stream([1] * 150, SamplingParams(bad_words=[[1, 2]], logprobs=3, stop="x")))


def test_the_programs_of_a_gpu_agree_within_rounding(folder):
    """Definitions, row buckets and running ahead, with preemption, beams, scores and a swap."""
    crowding = [replace(MIXED[3], max_tokens=110, ignore_eos=True)] * 2  # more than the cache holds
    params = [*crowding, *MIXED[:3], MIXED[4], replace(MIXED[1], stop=list("abcdefgh"))]
    options = {"dtype": "float32", "slots": 4, "token_budget": 16, "limits": {"num_beams": 3}}

    def results(engine):
        done = engine.generate([[1], [2], *PROMPTS[:5]], params)
        engine.update_weights(tiny(seed=1)[1])
        done += engine.generate(PROMPTS[:1], MIXED[0])
        log_probs = [*(out.logprobs for out in done), *engine.score(PROMPTS[:3])]
        return [out.token_ids for out in done], np.concatenate(log_probs)

    tokens, log_probs = results(small_engine(folder, draft=None, **options))
    with kernels.as_accelerator():
        engine = small_engine(folder, tree_size=4, cache_bytes=2 * TIGHT, **options)
        found = results(engine)
    assert found[0] == tokens
    np.testing.assert_allclose(found[1], log_probs, atol=2e-4)
    assert engine.stats.preemptions
    assert engine.stats.accepted.any()


class TestWithADraftThatIsAlwaysRight:
    """Each event is shifted through every position of an accepted run."""

    PROMPT = "abc"
    PARAMS = SamplingParams(
        seed=0,
        temperature=2,
        max_tokens=None,
        ignore_eos=True,
        logprobs=2,
        logit_bias=dict.fromkeys(range(64, 90), 20),
    )

    @pytest.fixture(scope="class")
    @classmethod
    def full(cls, plain):
        return plain.generate([cls.PROMPT], cls.PARAMS)[0]

    @pytest.fixture(scope="class")
    @classmethod
    def check(cls, folder, plain, full):
        engine = small_engine(
            folder, draft=Oracle(jnp.array([full.prompt_token_ids + full.token_ids] * 8)), slots=1
        )

        def check(**changes):
            params = replace(cls.PARAMS, **changes)
            [out] = engine.generate([cls.PROMPT], params)
            [reference] = plain.generate([cls.PROMPT], params)
            assert replace(out, steps=0) == replace(reference, steps=0)
            pieces = list(engine.stream(cls.PROMPT, params))
            assert "".join(piece.text for piece in pieces) == out.text
            assert joined(piece.token_ids for piece in pieces) == out.token_ids
            assert joined(piece.logprobs for piece in pieces) == out.logprobs
            return out

        return check

    def test_the_end_of_the_context(self, check):
        out = check()
        assert (len(out.prompt_token_ids + out.token_ids), out.finish_reason) == (160, "length")
        assert out.steps <= 1 + len(out.token_ids) / 6 + 1
        assert all(
            top[token] == value
            for top, token, value in zip(out.top_logprobs, out.token_ids, out.logprobs, strict=True)
            if token in top
        )

    @pytest.mark.parametrize("at", range(1, 10))
    def test_max_tokens(self, check, full, at):
        assert check(max_tokens=at).token_ids == full.token_ids[:at]

    @pytest.mark.parametrize("at", range(9))
    def test_an_end_id(self, check, full, at):
        out = check(stop_token_ids=[full.token_ids[at]])
        end = full.token_ids.index(full.token_ids[at])
        assert (out.token_ids, out.text, out.finish_reason) == (
            full.token_ids[: end + 1],
            full.text[:end],
            "stop",
        )

    @pytest.mark.parametrize("at", range(9))
    def test_stop_strings_and_stop_words(self, check, full, at):
        start = full.text.index(stop := full.text[at : at + 3])
        out = check(stop=["never", stop, full.text[at + 2 : at + 5]])
        assert (out.text, out.logprobs, out.finish_reason) == (
            full.text[:start],
            full.logprobs[: start + 3],
            "stop",
        )
        assert check(stop_words=[full.token_ids[at : at + 3]]).text == full.text[: start + 3]

    @pytest.mark.parametrize("at", range(9))
    def test_a_banned_phrase(self, check, full, at):
        start = full.text.index(phrase := full.text[at : at + 3])
        out = check(bad_words=[phrase], max_tokens=30)
        assert phrase not in out.text
        assert out.text[: start + 2] == full.text[: start + 2]


def test_more_searches_at_once_than_a_pass_has_rows_for(lookup, plain):
    params, prompts = SamplingParams(num_beams=2, max_tokens=6), PROMPTS[:4] * 2
    wide = Engine(lookup.config, lookup.params, slots=16, token_budget=16, tree_size=4)
    alone = [plain.generate([prompt], params)[0].token_ids for prompt in prompts]
    assert [out.token_ids for out in wide.generate(prompts, params)] == alone
