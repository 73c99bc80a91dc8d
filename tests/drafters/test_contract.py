"""What every drafter must do, checked on each."""

import functools
import re
from dataclasses import replace

import jax
import numpy as np
import pytest
from published import LAYOUTS
from support import exactly, random_prompts, small_engine, write_model

from jax_spec import SamplingParams
from jax_spec.engine import programs

PARAMS = [
    SamplingParams(temperature=0, max_tokens=30),
    SamplingParams(seed=1, temperature=0.5, frequency_penalty=0.2, max_tokens=None),
] * 4
PROMPTS = random_prompts(np.random.default_rng(2), 8, longest=100)
SIZES = {"slots": 3, "token_budget": 20, "tree_size": 10}
SHAPE = [[0], [1], [3], [0, 0], [0, 2], [1, 0], [0, 0, 0]]
DRAFTERS = {
    "narrower draft model": ("narrow", {}),
    "wider draft model, static tree": (
        "wide",
        {"draft_options": {"choices": SHAPE}, "tree_size": None},
    ),
    "eagle, static tree": ("eagle", {"draft_options": {"choices": SHAPE}, "tree_size": None}),
    "eagle3, 70 nodes": (
        "eagle3",
        {"draft_options": {"width": 10}, "tree_size": 70, "token_budget": 80},
    ),
    "medusa": ("medusa-vllm", {}),
    "eagle3 under rejection": ("eagle3", {"verify": "rejection"}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("drafters")
    write_model(root / "target", num_hidden_layers=8)
    write_model(root / "narrow", seed=1, num_hidden_layers=1, vocab_size=259)
    write_model(
        root / "wide", seed=1, num_hidden_layers=1, vocab_size=300, max_position_embeddings=16
    )
    for name in "eagle", "eagle3", "medusa-vllm":
        LAYOUTS[name].write(root / name)
    return root


@pytest.fixture(scope="module")
def expected(folders):
    return exactly(small_engine(folders / "target", draft=None, **SIZES).generate(PROMPTS, PARAMS))


@pytest.fixture(scope="module", params=DRAFTERS)
def engine(request, folders):
    name, options = DRAFTERS[request.param]
    return small_engine(folders / "target", draft=folders / name, **SIZES | options)


def test_it_drafts_and_the_output_is_plain_decodings(engine, expected):
    exact = slice(None, None, 2 if engine.options.rule.reweigh else 1)  # greedy is, under any rule
    for _ in "cold", "with cached prefixes":
        assert exactly(engine.generate(PROMPTS, PARAMS))[exact] == expected[exact]
    assert engine.stats.drafted[3, 1:3].all()  # from its network, at depths 1 and 2


def test_its_state_keeps_its_types_and_leaks_no_slot(engine, rng):
    before, requests = jax.tree.map(jax.typeof, engine._core.runner.state), []
    for _ in range(60):
        requests.append(
            engine.add(
                PROMPTS[rng.integers(8)],
                replace(PARAMS[1], max_tokens=int(rng.integers(1, 20)), stop="a"),
            )
        )
        for _ in range(8):
            engine.step()
        engine.cancel(requests[-rng.integers(1, min(4, len(requests) + 1))])
    while engine.busy:
        engine.step()
    engine.step()
    state = engine._core.runner.state
    assert jax.tree.map(jax.typeof, state) == before
    state.draft.workspace.check()
    assert state.draft.workspace.available == len(state.draft.workspace.counts)


def test_a_cached_prefix_leaves_a_head_the_state_of_a_cold_run(engine):
    """A head caches each position with the token after it, where these prompts first differ."""

    def head_state(*earlier):
        engine.sleep()
        engine.generate(earlier, SamplingParams(max_tokens=1))
        request = engine.add([*range(32), 5, 6], PARAMS[0])
        while not request.completions[0].token_ids:
            engine.step()
        draft, [slot] = engine._core.runner.state.draft, request.jobs[0].slots
        engine.cancel(request)
        return np.asarray(draft.workspace.gather_hidden(draft.held[slot, :1]))

    before = engine.stats.cached_tokens
    np.testing.assert_array_equal(head_state([*range(32), 9, 9]), head_state())
    assert engine.stats.cached_tokens == before + 16


@pytest.mark.parametrize("name", ["narrow", "eagle3"])
def test_no_step_copies_a_cache_or_a_table(folders, name):
    runner = small_engine(folders / "target", draft=folders / name, slots=1)._core.runner
    step = jax.jit(functools.partial(programs.sample, rows=48, most=8), donate_argnums=1)
    operands = np.zeros(1, np.int32), runner.state.tables, np.int32(1)
    text = step.lower(runner.weights, runner.state, *operands).compile().as_text()
    copied = set(re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", text))
    large = jax.tree.leaves((runner.state.cache, runner.state.draft.lookup.recycled))
    large += [x for x in jax.tree.leaves(runner.state.draft.own) if x.ndim == 5]
    assert copied
    assert not copied & {",".join(map(str, x.shape)) for x in large}


@pytest.mark.parametrize("heat", [{"temperature": 0.7}, {"temperature": 5, "top_k": 100}], ids=str)
def test_the_target_drafting_for_itself_is_nearly_always_right(folder, heat):
    """Even when it samples, because it knows the noise; and even on int8 weights."""
    engine = small_engine(
        folder, draft=folder, draft_options={"lookup": False, "levels": 4, "width": 2}, slots=1
    )
    completions = engine.generate(
        PROMPTS[:4], SamplingParams(seed=0, max_tokens=41, ignore_eos=True, **heat)
    )
    assert 4 * 40 / sum(out.steps - 1 for out in completions) > 3.3
