"""The decode layer against a plain loop, on a model that is a table of the last two tokens."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import log_softmax, no_compilation

from jax_spec import SamplingParams, decode
from jax_spec.decode import Status
from jax_spec.kernels import noise
from jax_spec.tree import Tree

VOCAB, END, SLOTS, NODES = 7, 6, 12, 10
LIMITS = decode.Limits(vocab_size=VOCAB, max_len=24, logprobs=3, bad_words=4, logit_bias=4)
TABLE = np.float32(1.5 * np.random.default_rng(1).standard_normal((VOCAB, VOCAB, VOCAB)))
TABLE[..., END] -= 2

setup, step, walk = jax.jit(decode.setup), jax.jit(decode.step), jax.jit(decode.walk)


def started(prompts, params, processor=None, end_ids=(END,), slots=None):
    requests = decode.prepare(LIMITS, prompts, params, end_ids=end_ids)
    return setup(
        decode.init(SLOTS, LIMITS, processor),
        np.arange(len(prompts)) if slots is None else np.array(slots),
        requests,
    )


def outputs(state):
    state = jax.device_get(state)
    return [
        ids[start:end].tolist()
        for ids, start, end in zip(state.ids, state.prompt_lengths, state.lengths, strict=True)
    ]


def ends_with(text, word):
    return text[len(text) - len(word) :] == list(word)


def by_hand(prompt, params):
    """Tokens, log-probs and status, as vLLM and TensorRT-LLM describe each feature."""
    text, log_probs, top_p = list(prompt), [], params.top_p
    stops = {*params.stop_token_ids, *([] if params.ignore_eos else [END])}
    while True:
        raw, output, n = TABLE[text[-2], text[-1]], text[len(prompt) :], params.no_repeat_ngram_size
        x = np.float64(raw) + [params.logit_bias.get(token, 0) for token in range(VOCAB)]
        for token in range(VOCAB):
            if token in text:
                x[token] *= params.repetition_penalty ** (1 if x[token] < 0 else -1)
            x[token] -= params.frequency_penalty * output.count(token) + params.presence_penalty * (
                token in output
            )
            repeats = n and any(
                ends_with([*text, token], text[j : j + n]) for j in range(len(text) - n + 1)
            )
            early = token in stops and len(output) < params.min_tokens
            if (
                repeats
                or early
                or any(ends_with([*output, token], word) for word in params.bad_words)
            ):
                x[token] = -np.inf
        if x.max() == -np.inf:
            return output, log_probs, Status.ALL_BANNED
        token = x.argmax()
        if params.temperature:
            x = (x - x.max()) / params.temperature
            x[np.exp(x) < params.min_p] = -np.inf
            x[x < np.sort(x)[-params.top_k]] = -np.inf
            probs = np.exp(log_softmax(x))
            x[[top_p < 1 and probs[probs > p].sum() >= top_p for p in probs]] = -np.inf
            token = np.argmax(x + np.asarray(noise_of(noise.stream_key(params.seed), len(text))))
        text.append(int(token))
        log_probs.append(log_softmax(raw if params.logprobs_mode == "raw_logprobs" else x)[token])
        decayed = max(top_p * params.top_p_decay, min(top_p, params.top_p_min))
        top_p = params.top_p if token == params.top_p_reset_id else decayed
        endings = {
            Status.END_ID: token in stops,
            Status.STOP_WORD: len(output) >= params.min_tokens
            and any(ends_with(text, word) for word in params.stop_words),
            Status.LENGTH: len(output) + 1 == params.max_tokens or len(text) == LIMITS.max_len,
        }
        for status in filter(endings.get, endings):
            return text[len(prompt) :], log_probs, status


@jax.jit
def noise_of(key, position):
    return noise.gumbel(noise.fold(key, position), jnp.arange(VOCAB))


def random_params(rng):
    def words():
        return [rng.integers(VOCAB, size=rng.integers(1, 4)).tolist() for _ in range(3)]

    features = {
        "temperature": rng.choice([0, 0.5, 2]),
        "top_k": int(rng.integers(1, 5)),
        "top_p": rng.uniform(0.3, 1),
        "min_p": rng.uniform(0, 0.4),
        "top_p_decay": 0.8,
        "top_p_min": 0.4,
        "top_p_reset_id": int(rng.integers(VOCAB)),
        "min_tokens": int(rng.integers(5)),
        "stop_token_ids": [int(rng.integers(VOCAB))],
        "stop_words": words(),
        "ignore_eos": True,
        "logit_bias": {int(rng.integers(VOCAB)): rng.normal()},
        "repetition_penalty": rng.uniform(0.5, 2),
        "presence_penalty": rng.normal(),
        "frequency_penalty": rng.normal() / 2,
        "bad_words": words(),
        "no_repeat_ngram_size": int(rng.integers(1, 4)),
        "logprobs_mode": "processed_logprobs",
    }
    chosen = {name: value for name, value in features.items() if rng.random() < 0.35}
    return SamplingParams(
        seed=int(rng.integers(2**62)), max_tokens=int(rng.integers(5, 30)), **chosen
    )


def random_tree(rng, text, future):
    """Tokens, parents and logits. About half of the nodes are on the text's true path."""
    parents, texts = [-1], [text]
    for node in range(1, NODES):
        parents.append(int(rng.integers(max(0, node - 2), node)))
        before = texts[parents[-1]]
        knows = len(before) < len(future) and rng.random() < 0.7
        texts.append([*before, future[len(before)] if knows else rng.integers(VOCAB)])
    return [t[-1] for t in texts], parents, [TABLE[t[-2], t[-1]] for t in texts]


@pytest.mark.parametrize("seed", range(12))
def test_any_settings_trees_and_batches_give_plain_decoding(seed):
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(VOCAB, size=rng.integers(2, 9)).tolist() for _ in range(SLOTS)]
    params = [random_params(rng) for _ in prompts]
    plain = speculative = started(prompts, params)

    def texts(state):
        return [prompt + output for prompt, output in zip(prompts, outputs(state), strict=True)]

    while Status.RUNNING in plain.status.tolist():
        plain, _ = step(plain, np.array([TABLE[text[-2], text[-1]] for text in texts(plain)]))
    for slot, (tokens, log_probs, status) in enumerate(map(by_hand, prompts, params)):
        assert (outputs(plain)[slot], plain.status.tolist()[slot]) == (tokens, status)
        np.testing.assert_allclose(
            np.asarray(plain.log_probs)[slot, len(prompts[slot]) :][: len(tokens)],
            log_probs,
            atol=1e-5,
        )
        assert np.asarray(plain.cum_log_probs)[slot] == pytest.approx(sum(log_probs), abs=1e-4)

    futures, longest = texts(plain), 0
    while Status.RUNNING in speculative.status.tolist():
        slots, before = np.int32(rng.permutation(SLOTS)[:5]), texts(speculative)
        tokens, parents, logits = map(
            np.array, zip(*(random_tree(rng, before[s], futures[s]) for s in slots), strict=True)
        )
        tree = Tree.of(tokens, parents)
        speculative, emitted = jax.device_get(
            walk(speculative, logits.reshape(-1, VOCAB), slots, NODES * np.arange(5), tree)
        )
        for slot, new, count in zip(slots, emitted.tokens, emitted.count, strict=True):
            before[slot] += new[:count].tolist()
        assert texts(speculative) == before
        longest = max(longest, emitted.count.max())
    assert longest > 2
    jax.tree.map(np.testing.assert_array_equal, speculative, jax.device_get(plain))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
def test_lists_of_padded_logits_with_several_tokens_per_step(dtype):
    state = started([[0], [0]], SamplingParams(temperature=0, logprobs=2), slots=[7, 2])
    logits = np.full((2, 3, VOCAB + 2), np.nan, dtype)
    logits[..., :VOCAB] = 4 * np.eye(VOCAB)[[[1, 2, 3], [4, 5, 0]]] - np.arange(VOCAB) / 8
    state, emitted = step(state, list(logits), np.array([2, 7]), drafts=np.array([[1, 2], [4, 3]]))
    assert emitted.tokens.tolist() == [[1, 2, 3], [4, 5, -1]]
    assert (outputs(state)[2], outputs(state)[7]) == ([1, 2, 3], [4, 5])
    assert emitted.top_tokens[0].tolist() == [[1, 0, -1], [2, 0, -1], [3, 0, -1]]
    np.testing.assert_allclose(
        emitted.top_log_probs[1, 1, :2], log_softmax(logits[1, 1, :VOCAB])[[5, 0]], atol=1e-6
    )


@pytest.mark.parametrize("tiny", [1e-3, 1e-4, 1e-5, 1e-6, 1e-8])
def test_a_tiny_temperature_or_top_p_tends_to_greedy(rng, tiny):
    logits = np.float16([rng.permutation(VOCAB) * 9000] * SLOTS)
    params = [
        SamplingParams(seed=i, **{("temperature", "top_p")[i % 2]: tiny}) for i in range(SLOTS)
    ]
    _, emitted = step(started([[0]] * SLOTS, params), logits)
    assert emitted.tokens.ravel().tolist() == [logits[0].argmax()] * SLOTS
    assert np.isfinite(emitted.log_probs).all()


def test_a_failing_row_fails_alone():
    logits, greedy = np.zeros((SLOTS, VOCAB), np.float32), SamplingParams(temperature=0)
    logits[1, 3], logits[2], logits[4, 2] = np.nan, -np.inf, np.inf
    everything = replace(
        greedy, bad_words=[[0], [1], [2], [3]], logit_bias=dict.fromkeys([4, 5, 6], -np.inf)
    )
    state, emitted = step(
        started(
            [[0]] * 5, [greedy, SamplingParams(top_k=2, top_p=0.5), greedy, everything, greedy]
        ),
        logits,
    )
    expected = [
        Status.RUNNING,
        Status.NOT_A_NUMBER,
        Status.ALL_BANNED,
        Status.ALL_BANNED,
        Status.NOT_A_NUMBER,
        Status.IDLE,
    ]
    assert emitted.status[:6].tolist() == expected
    assert outputs(state)[:5] == [[0], [], [], [], []]


def test_a_new_request_inherits_nothing_and_compiles_nothing():
    logits = TABLE[0, np.arange(SLOTS) % VOCAB]
    fancy = SamplingParams(seed=1, bad_words=[[2]], top_p=0.6, top_p_decay=0.5, frequency_penalty=2)
    fresh, _ = step(started([[1, 2]], SamplingParams(seed=5)), logits)
    used = started([[3, 3, 3]], fancy)
    with no_compilation():
        used, _ = step(used, logits)
        used, _ = step(
            setup(
                used,
                np.arange(1),
                decode.prepare(LIMITS, [[1, 2]], SamplingParams(seed=5), end_ids=[END]),
            ),
            logits,
        )
    jax.tree.map(
        np.testing.assert_array_equal,
        replace(used, tiled_log_probs=0),
        replace(fresh, tiled_log_probs=0),
    )


def test_a_step_copies_no_history():
    state = jax.eval_shape(lambda: decode.init(SLOTS, replace(LIMITS, max_len=2**16)))
    logits, drafts = np.zeros((SLOTS, 3, VOCAB), np.float32), np.zeros((SLOTS, 2), np.int32)
    compiled = jax.jit(decode.step, donate_argnums=0).lower(state, logits, drafts=drafts).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**16


def test_a_processor_advances_along_the_accepted_path_only():
    counting = decode.Processor(
        {"next": 0},
        process=lambda state, logits: jnp.where(
            jnp.arange(VOCAB) == state["next"], logits, -jnp.inf
        ),
        advance=lambda state, token: {"next": (token + 1) % 5},
    )
    state = started(
        [[0]] * 2, [SamplingParams(processor_state={"next": start}) for start in (0, 4)], counting
    )
    state, emitted = step(state, np.zeros((2, 4, VOCAB)), drafts=np.array([[0, 3, 2], [4, 0, 1]]))
    assert emitted.tokens.tolist() == [[0, 1, -1, -1], [4, 0, 1, 2]]
    assert state.processor_state["next"].tolist()[:3] == [2, 3, 0]


@pytest.mark.parametrize(
    "bad",
    [
        {"n": 0}, {"n": 10**9}, {"temperature": -1}, {"temperature": float("nan")},
        {"temperature": "hot"}, {"top_k": -2}, {"top_k": 1.5}, {"top_p": 0}, {"top_p": 1.1},
        {"min_p": 2}, {"top_p_decay": 0}, {"seed": 2**64}, {"seed": 0.5}, {"max_tokens": 0},
        {"max_tokens": True}, {"min_tokens": 17}, {"stop": [""]}, {"stop_token_ids": [-1]},
        {"stop_token_ids": [VOCAB]}, {"stop_words": [1, 2]}, {"stop_words": [[0] * 17]},
        {"ignore_eos": "no"}, {"logit_bias": {"1": 2}}, {"logit_bias": {1: float("inf")}},
        {"logit_bias": {VOCAB: 1}}, {"repetition_penalty": 0}, {"presence_penalty": float("inf")},
        {"bad_words": "word"}, {"bad_words": [[]]}, {"bad_words": [[0]] * 5},
        {"no_repeat_ngram_size": 33}, {"logprobs": 4}, {"logprobs_mode": "raw"}, {"num_beams": 9},
        {"early_stopping": 2}, {"top_k": 3, "num_beams": 2}, {"n": 3, "num_beams": 2},
        {"stop_words": [{1, 2}]},
    ],
    ids=str,
)  # fmt: skip
def test_a_bad_setting_is_refused_by_name(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} "):
        decode.prepare(LIMITS, [[0]], SamplingParams(**bad))
