"""Requests and weights coming and going."""

import concurrent.futures
import os
import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import exactly, random_prompts, small_engine, tiny

from jax_spec import Engine, GenerationError, SamplingParams, decode, kernels, models
from jax_spec.engine import keeping, saved

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


def assert_all_free(engine):
    [scheduler] = engine._core.schedulers
    assert scheduler.pool.available == scheduler.pool.size
    assert len(set(scheduler.free_slots)) == len(scheduler.tables)


def test_random_adds_steps_cancels_and_updates(folder, rng):
    engine = small_engine(folder, token_budget=9, cache_bytes=9 * 3 * 2 * 2 * 16 * 16 * 2)
    versions, prompts = [tiny(seed)[1] for seed in (0, 1)], random_prompts(rng, 5, longest=70)
    answers, params = [], replace(GREEDY, max_tokens=64)
    for weights in versions:
        reference = small_engine(folder, draft=None, prefix_caching=False)
        reference.update_weights(weights)
        answers.append([out.logprobs for out in reference.generate(prompts, params)])

    requests, version, used = [], 0, {}
    for action in rng.choice(
        ["add", "step", "cancel", "update"], 1500, p=[0.06, 0.92, 0.015, 0.005]
    ):
        if action == "add":
            requests.append((index := rng.integers(5), engine.add(prompts[index], params)))
        elif action == "cancel" and requests:
            engine.cancel(requests[-1 - rng.integers(min(6, len(requests)))][1])
        elif action == "update":
            engine.update_weights(versions[1 - version])
        else:
            engine.step()
        used |= {
            request: version for _, request in requests if request.done and request not in used
        }
        version ^= action == "update"
    while engine.busy:
        engine.step()

    for index, request in requests:
        [out] = request.completions
        assert out.logprobs == answers[used.get(request, version)][index][: len(out.logprobs)]
        assert out.finish_reason == ("length" if len(out.logprobs) == 64 else "cancelled")
    assert engine.stats.preemptions
    assert set(used.values()) == {0, 1}
    assert_all_free(engine)


def test_cancelling_between_chunks_more_often_than_there_are_slots(lookup):
    for first in range(20):
        request = lookup.add([first] + [9] * 120, GREEDY)
        assert lookup.step() == []
        lookup.cancel(request)
        assert request.completions[0].finish_reason == "cancelled"
    assert_all_free(lookup)


def test_all_samples_of_a_request_share_one_version_and_step_still_returns_it(folder, plain):
    engine, prompt, params = small_engine(folder), list(range(70)), replace(GREEDY, n=3)
    request = engine.add(prompt, params)
    engine.step()
    engine.update_weights(tiny(seed=1)[1])
    assert exactly(request.completions) == exactly(plain.generate([prompt], params))
    assert engine.busy
    assert engine.step() == [request]
    assert not engine.busy


def test_a_queued_request_does_not_follow_the_callers_dict(lookup):
    bias = {7: 99}
    request = lookup.add([1], SamplingParams(logit_bias=bias, max_tokens=1))
    bias[9999] = 1
    assert lookup.step() == [request]
    assert request.completions[0].token_ids == [7]


def test_a_stream_that_is_closed_in_the_middle_of_a_step_harms_nobody(lookup, plain, monkeypatch):
    pieces, device_get = lookup.stream([1], replace(GREEDY, max_tokens=None)), jax.device_get
    next(pieces)
    monkeypatch.setattr(jax, "device_get", lambda x: pieces.close() or device_get(x))
    assert exactly(lookup.generate([[2]], GREEDY)) == exactly(plain.generate([[2]], GREEDY))
    assert_all_free(lookup)


def test_closing_a_stream_cancels_it(lookup):
    pieces = lookup.stream([1], SamplingParams(max_tokens=None, ignore_eos=True))
    next(pieces)
    pieces.close()
    assert_all_free(lookup)


def test_weights_come_out_as_they_went_in_and_survive_donation(folder):
    engine, (_, weights) = small_engine(folder), tiny(seed=3)
    live = {name: jnp.array(x, jnp.float32) for name, x in weights.items()}
    engine.update_weights(live)
    before = engine.generate([[1, 2]], GREEDY)
    scrub = jax.jit(lambda params: jax.tree.map(jnp.zeros_like, params), donate_argnums=0)
    scrub((live, engine.params))
    jax.tree.map(np.testing.assert_array_equal, engine.params, weights)
    assert {x.dtype.name for x in engine.params.values()} == {"bfloat16"}
    assert exactly(engine.generate([[1, 2]], GREEDY)) == exactly(before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": np.zeros(1)}, "unknown tensors: extra"),
        ({"lm_head.weight": np.zeros((2, 2))}, r"lm_head.weight has shape \(2, 2\)"),
        ({"model.norm.weight": np.ones(40, int)}, "not a float"),
    ],
)
def test_a_wrong_tree_is_refused_and_the_old_weights_stay(lookup, change, message):
    before = exactly(lookup.generate([[1, 2]], GREEDY))
    with pytest.raises(ValueError, match=message):
        lookup.update_weights(tiny(seed=3)[1] | change)
    assert exactly(lookup.generate([[1, 2]], GREEDY)) == before


def test_live_weights_need_no_files_and_match_the_differentiable_pass():
    config, params = tiny(torch_dtype="float32")
    engine = Engine(config, params, draft=None, slots=8, token_budget=48)
    [out] = engine.generate([[3, 4, 5]], GREEDY)
    tokens, mask = np.array([[0, 0, 3, 4, 5, *out.token_ids]]), np.arange(29)[None] >= 2

    @jax.jit
    def log_probs(params):
        logits = models.forward(config, params, tokens, mask)[0, 4:-1]
        return jax.nn.log_softmax(logits)[np.arange(24), tokens[0, 5:]]

    np.testing.assert_allclose(log_probs(params), out.logprobs, atol=1e-4)
    gradients = jax.jit(jax.grad(lambda params: log_probs(params).sum()))(params)
    engine.update_weights({name: params[name] + 1e-5 * gradients[name] for name in params})
    assert sum(engine.score(tokens[:, 2:])[0][2:]) > out.cumulative_logprob
    with pytest.raises(ValueError, match="needs a tokenizer"):
        engine.generate(["text"])


def test_sleep_frees_the_cache(lookup):
    before = exactly(lookup.generate([[1] * 40], GREEDY))
    shape = lookup._core.runner.state.cache.keys.shape
    count = sum(array.shape == shape for array in jax.live_arrays())
    lookup.sleep()
    assert sum(array.shape == shape for array in jax.live_arrays()) == count - 1
    assert exactly(lookup.generate([[1] * 40], GREEDY)) == before


def test_threads_share_an_engine(lookup, plain, rng):
    prompts = random_prompts(rng, 24)

    def answer(index):
        if index % 2:
            return lookup.generate([prompts[index]], GREEDY)[0].token_ids
        return [
            token for piece in lookup.stream(prompts[index], GREEDY) for token in piece.token_ids
        ]

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        assert list(threads.map(answer, range(24))) == [
            out.token_ids for out in plain.generate(prompts, GREEDY)
        ]
    assert_all_free(lookup)


def test_ctrl_c_in_a_step_leaves_a_working_engine(lookup, monkeypatch):
    before = exactly(lookup.generate([[1] * 40], GREEDY))

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(jax, "device_get", interrupted)
        with pytest.raises(KeyboardInterrupt):
            lookup.generate([[1] * 40] * 20, GREEDY)
    assert exactly(lookup.generate([[1] * 40], GREEDY)) == before


def test_failing_requests_fail_alone_and_say_why(folder, plain):
    engine, weights = small_engine(folder), tiny()[1]
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"].copy()
    weights["model.embed_tokens.weight"][260] = np.nan
    engine.update_weights(weights)
    banned = SamplingParams(logit_bias=dict.fromkeys(range(264), -np.inf))
    with pytest.raises(GenerationError, match=r"2 of 3.*Number 1.*NaN") as caught:
        engine.generate([[1], [260] * 40, [1]], [GREEDY, GREEDY, banned])
    sound, _, silenced = caught.value.completions
    assert (
        exactly([sound])
        == exactly(plain.generate([[1]], GREEDY))
        == exactly(engine.generate([[1]], GREEDY))
    )
    assert "every token is banned" in silenced.error


def test_a_processor_takes_its_start_state_from_each_request(folder):
    counting = decode.Processor(
        0,
        lambda want, logits: jnp.where(jnp.arange(264) == want, logits, -jnp.inf),
        lambda want, token: (token + 1) % 4,
    )
    engine = small_engine(folder, processor=counting, slots=2)
    first, second = engine.generate(
        [[1]] * 2, [SamplingParams(max_tokens=40), SamplingParams(max_tokens=3, processor_state=9)]
    )
    assert (first.token_ids, second.token_ids) == ([0, 1, 2, 3] * 10, [9, 2, 3])
    assert first.steps < 25
    with pytest.raises(ValueError, match="processor_state"):
        engine.generate([[1]], SamplingParams(processor_state=[1, 2]))


def test_kept_programs_serve_the_next_engine_and_damaged_ones_are_made_again(
    folder, plain, tmp_path, monkeypatch
):
    def answers(**options):
        engine = small_engine(folder, draft=None, keep_programs=True, **options)
        return exactly(engine.generate([[1, 2]], GREEDY))

    monkeypatch.setattr(saved, "folder", tmp_path.joinpath)
    expected = exactly(plain.generate([[1, 2]], GREEDY))
    assert answers() == expected
    with monkeypatch.context() as patch:
        patch.setattr(keeping, "jitted", None)
        assert answers() == expected
        with pytest.raises(AttributeError, match="__wrapped__"):  # other shapes, other programs
            answers(max_len=99)
        with pytest.raises(AttributeError, match="__wrapped__"), kernels.definitions():
            answers()
    for path in tmp_path.glob("programs/*"):
        path.write_bytes(path.read_bytes()[:-50])
    assert answers() == expected


def test_programs_are_kept_whole_where_jax_has_a_cache_of_its_own(folder, tmp_path):
    script = """if True:
        import sys
        from jax_spec import Engine, SamplingParams, engine

        def answer(keep):
            one = Engine.from_pretrained(sys.argv[1], draft=None, keep_programs=keep)
            return one.generate([[1, 2]], SamplingParams(temperature=0))[0].token_ids

        expected = answer(False)
        engine.devices.jitted.cache_clear()
        assert answer(True) == answer(True) == expected
    """
    environment = os.environ | {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    subprocess.run([sys.executable, "-c", script, folder], env=environment, check=True)


def test_the_files_that_were_read_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "MOST_FILES", 2)
    for name, read_at in ("a", 2), ("b", 1), ("c", 3):
        saved.keep(tmp_path / "kind" / name, b"")
        os.utime(tmp_path / "kind" / name, (read_at, 0))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "c", "kind"]
