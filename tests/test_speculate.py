import functools
import itertools
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from support import assert_frequencies, log_softmax, tiny

from jax_spec import SamplingParams, decode, kernels, ragged, speculate, verify
from jax_spec.checks import Oracle, check_model
from jax_spec.drafters import DraftModel, Lookup, NoDraft
from jax_spec.kernels import native
from jax_spec.models import Decoder


def started(model, drafter, prompts, params, vocab, max_len=48, **options):
    limits = decode.Limits(vocab_size=vocab, max_len=max_len, logit_bias=1, bad_words=1, logprobs=0)
    requests = decode.prepare(limits, prompts, params, samples=range(len(prompts)))

    @jax.jit
    def start(model, drafter):
        text = decode.setup(decode.init(len(prompts), limits), np.arange(len(prompts)), requests)
        return speculate.init(model, drafter, text, **options)

    return start(model, drafter)


def test_a_dense_model_speculates_under_scan():
    model, drafter, prompts = toy.toy(5), Lookup(table_size=512), [[1], [2, 3, 0] * 7, [4, 4]]
    state = started(
        model, drafter, prompts, SamplingParams(temperature=0, max_tokens=25), vocab=5, tree_size=8
    )
    state, info = jax.lax.scan(
        lambda state, _: speculate.step(model, drafter, state), state, length=28
    )
    for slot, text in enumerate(prompts):
        for _ in range(25):
            text = [*text, toy.next_logits(model, text).argmax()]
        assert state.decode.ids[slot, : state.decode.lengths[slot]].tolist() == text
    accepted, drafted = info.accepted.sum(0), info.drafted.sum(0)
    assert accepted[0].sum() == info.emitted.count.sum() - (info.emitted.count > 0).sum() > 10
    assert (accepted <= drafted).all()
    assert drafted[1:3].any(1).all()  # copies, and recycled logits


def test_an_empty_prompt_ends_the_loop_and_is_reported():
    model, drafter = toy.toy(5), NoDraft()
    state, steps = speculate.run(
        model, drafter, started(model, drafter, [[]], SamplingParams(), vocab=5)
    )
    assert steps == 0
    with pytest.raises(RuntimeError, match="prompt is empty"):
        speculate.check(drafter, state)


def test_the_check_passes_a_sound_model_and_catches_one_that_ignores_the_mask():
    model = toy.toy(11)
    assert check_model(model, 11) < 1e-5

    def causal(params, tokens, positions, mask, cache, write_index):
        rows = write_index[:, None, None] + jnp.arange(tokens.shape[1])[:, None]
        return toy.apply(
            params, tokens, positions, jnp.arange(cache.shape[1]) <= rows, cache, write_index
        )

    with pytest.raises(ValueError, match="positions and mask"):
        check_model(replace(model, apply=causal), 11)


def rough_drafter(vocab, lookup):
    rough = toy.toy(vocab, noise=0.25)
    return DraftModel(model=rough, lookup=lookup, choices=None, levels=2, width=2, children=3)


@pytest.mark.parametrize("rule", [verify.walk, verify.rejection], ids=["walk", "rejection"])
def test_sampling_through_trees_follows_the_target(rule):
    model = toy.toy(4)
    drafter = rough_drafter(4, Lookup(depth=3, table_size=512))
    prompt = [1, 2, 1, 3, 1]
    count = 300
    params = SamplingParams(seed=0, max_tokens=4, temperature=1.3)
    state = started(
        model, drafter, [prompt] * count, params, vocab=4, max_len=10, tree_size=5, rule=rule
    )

    @jax.jit
    def generate(state, salt):
        settings = replace(state.decode.settings, key=state.decode.settings.key + salt)
        state, _ = speculate.run(
            model, drafter, replace(state, decode=replace(state.decode, settings=settings))
        )
        return state.decode.ids[:, 6:9], state.draft.workspace

    samples, workspaces = zip(
        *(generate(state, np.uint32(salt)) for salt in range(100)), strict=True
    )
    assert (workspaces[0].status, workspaces[0].available) == (0, len(workspaces[0].counts))
    expected = np.ones((4, 4, 4, 4))
    for text in itertools.product(range(4), repeat=4):
        for i, token in enumerate(text):
            expected[text] *= np.exp(
                log_softmax(toy.next_logits(model, [*prompt, *text[:i]]) / 1.3)
            )[token]
    assert_frequencies(np.concatenate(samples) @ [16, 4, 1], expected.sum(0))


@functools.cache
def paged():
    config, params = tiny(max_position_embeddings=8192)
    model, drafter = Decoder.build(config, params), Lookup(table_size=64)
    state = started(
        model,
        drafter,
        [[1, 2, 3]] * 4,
        SamplingParams(),
        vocab=config.vocab_size,
        max_len=8192,
        tree_size=4,
    )
    return jax.jit(speculate.step, donate_argnums=2), model, drafter, state


def test_the_step_updates_the_cache_in_place():
    step, model, drafter, state = paged()
    compiled, cache = step.lower(model, drafter, state).compile(), jax.tree.leaves(state.cache)
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= sum(array.nbytes for array in cache)
    assert memory.temp_size_in_bytes < cache[0].nbytes // len(cache[0]) // 2
    state = jax.tree.map(jnp.copy, state)
    addresses = [array.unsafe_buffer_pointer() for array in jax.tree.leaves(state.cache)]
    state, _ = compiled(model, drafter, state)
    assert [array.unsafe_buffer_pointer() for array in jax.tree.leaves(state.cache)] == addresses


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_the_step_lowers_with_each_platforms_handlers_and_no_callback(platform):
    step, *operands = paged()
    text = step.trace(*operands).lower(lowering_platforms=(platform,)).as_text()
    handlers = {
        "cpu": set(native.HANDLERS["cpu"])
        - {
            "reserve",
            "slim",
            "read_memory",
            "multiply_registers",
            "choose_experts",
            "grouped_linear",
            "mix_experts",
        },
        "cuda": set(native.HANDLERS.get("CUDA", ())),
    }
    assert set(re.findall(r"custom_call @jax_spec_(\w+)", text)) == handlers.get(platform, set())
    assert "callback" not in text


def test_too_many_atoms_fail_the_step_and_change_nothing(monkeypatch):
    _, model, drafter, state = paged()
    monkeypatch.setattr(ragged.Plan, "of", functools.partial(ragged.Plan.of, max_atoms=3))
    after, info = jax.jit(lambda state: speculate.step(model, drafter, state))(state)
    assert after.failed
    assert not info.emitted.count.any()
    jax.tree.map(
        np.testing.assert_array_equal, (after.decode, after.seen), (state.decode, state.seen)
    )


def test_the_programs_of_an_accelerator_agree_within_rounding():
    config, params = tiny(torch_dtype="float32")
    prompts = [[1, 2, 3] * 9, [7]]
    sampling = SamplingParams(seed=3, top_k=9, top_p=0.9, frequency_penalty=0.5, max_tokens=12)

    def generate(drafter):
        model = Decoder.build(config, params)
        state = started(model, drafter, prompts, sampling, vocab=config.vocab_size, tree_size=7)
        state, steps = jax.jit(speculate.run)(model, drafter, state)
        return state.decode, steps

    native, _ = generate(Lookup(table_size=64))
    with kernels.as_accelerator():
        defined, steps = generate(Oracle(native.ids))
    assert steps < 9
    np.testing.assert_array_equal(defined.ids, native.ids)
    np.testing.assert_allclose(defined.log_probs, native.log_probs, atol=1e-4)
