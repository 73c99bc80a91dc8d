"""Trees follow costs and acceptance, and tokens follow neither."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from support import small_engine

from jax_spec import SamplingParams, decode, kernels, speculate
from jax_spec.drafters import Costs, DraftModel, Lookup, PassCost
from jax_spec.drafters.pricing import FIRST_GAINS, Market
from jax_spec.engine import costs, saved

VOCAB, STEPS = 50, 200
MODEL, DRAFTER = toy.toy(VOCAB), Lookup(table_size=4096)
LIMITS = decode.Limits(vocab_size=VOCAB, max_len=3600, logit_bias=1, bad_words=1, logprobs=0)
GREEDY = SamplingParams(temperature=0, max_tokens=None)


def priced(free_rows=8, per_row=0.3, building=0.05, logit_row=0.01, draft=0, **attention):
    by_rows = 1 + per_row * np.maximum(np.arange(65) - free_rows, 0)
    table = Costs(PassCost(by_rows, **attention), PassCost(np.full(65, draft)), building, logit_row)
    return jax.tree.map(jnp.float32, table)


@jax.jit
def steps(drafter, requests, table):
    text = decode.setup(decode.init(1, LIMITS), np.arange(1), requests)

    def step(state, _):
        state, info = speculate.step(MODEL, drafter, state, rows=64, costs=table)
        return state, (info.drafted[0].sum(), info.accepted[0].sum(), state.gains.min() >= 0)

    return jax.lax.scan(step, speculate.init(MODEL, drafter, text), length=STEPS)


def run(table, params=GREEDY, drafter=DRAFTER):
    state, counts = steps(drafter, decode.prepare(LIMITS, [[1, 2, 3]], params), table)
    return state.decode.ids[0, :STEPS].tolist(), *map(np.asarray, counts)


def test_trees_fill_the_rows_that_are_free_and_the_tokens_stay():
    results = [run(priced(rows, per_row=3.0)) for rows in (1, 4, 12)]
    assert [drafted.max() for _, drafted, _, _ in results] == [0, 3, 11]
    assert results[0][0] == results[1][0] == results[2][0]


def test_trees_shrink_as_the_context_makes_rows_dear():
    hot = replace(GREEDY, temperature=1, seed=0)
    _, drafted, _, _ = run(priced(16, building=0, per_score=0.003), hot)
    assert drafted[10:30].mean() > 2 * drafted[-20:].mean()


def test_a_drafter_that_loses_time_rests_and_is_tried_again():
    noise = replace(GREEDY, temperature=100, seed=0)
    _, _, accepted, active = run(priced(2, building=0.3), noise)
    assert accepted.mean() < 0.1
    assert 0 < active[STEPS // 4 :].mean() < 0.2
    assert run(priced(16, building=0.05))[3].all()


def test_a_draft_model_that_gains_less_than_its_passes_cost_rests():
    growth = {"lookup": None, "choices": None, "levels": 3, "width": 2, "children": 2}
    rough = DraftModel(model=toy.toy(VOCAB, noise=0.3), **growth)
    _, _, accepted, active = run(priced(4, building=0), drafter=rough)
    assert 0.1 < accepted.mean() < 0.7
    assert active.all()
    _, drafted, accepted, _ = run(priced(4, building=0, draft=0.8), drafter=rough)
    assert drafted.any()
    assert (drafted[STEPS // 4 :] > 0).mean() < 0.2


def test_an_accelerator_takes_the_widest_shape_that_is_nearly_free(folder, monkeypatch):
    monkeypatch.setattr(costs, "_seconds_by_rows", lambda *_: np.array([1, 1.1, 2, 8]))
    shapes = []
    with kernels.as_accelerator():
        runner = small_engine(folder, tree_size=None, slots=64, token_budget=256)._core.runner
        monkeypatch.setattr(runner, "_run", lambda *_, rows, most: shapes.append(rows))
        for count in 1, 8, 64:
            runner.sample([range(count)], [np.zeros(1)], unread=count, steps=1)
    assert shapes == [16, 16, 64]


@pytest.mark.parametrize(
    ("max_tokens", "logit_row", "rows"),
    [(200, 0.01, 15), (210, 1.0, 5), (16, 1.0, 0), (200, None, 0)],
)
def test_a_prompt_gets_logits_as_far_as_its_answer_repays(max_tokens, logit_row, rows):
    requests = decode.prepare(LIMITS, [range(16)], SamplingParams(max_tokens=max_tokens))

    @jax.jit
    def logits(table):
        text = decode.setup(decode.init(1, LIMITS), np.arange(1), requests)
        state, slots = speculate.init(MODEL, DRAFTER, text), jnp.arange(1)
        market = Market.of(table, text, slots, state.gains)
        return speculate.schedule(MODEL, state, slots, 64, DRAFTER, market)[0].logit_rows

    assert [row for row in logits(priced(logit_row=logit_row)) if row >= 0] == [
        *range(15 - rows, 16)
    ]


def test_a_row_that_was_timed_as_free_still_costs_and_dear_ones_stay_as_timed(plain):
    timed = np.maximum(np.array(costs.CPU_ROWS), 12.0)
    by_rows = costs._pass_cost(plain.config, 1, timed, 64).by_rows
    assert (np.diff(by_rows) > 0.1).all()
    np.testing.assert_allclose(by_rows[16:], np.arange(16, 65), rtol=1e-6)


def test_a_crowd_that_loses_time_does_not_stop_a_lone_request_from_drafting():
    requests = decode.prepare(LIMITS, [[1]] * 8, GREEDY)
    text = decode.setup(decode.init(8, LIMITS), np.arange(8), requests)
    crowd = Market.of(priced(), text, jnp.arange(8), jnp.array(FIRST_GAINS))
    gains = crowd.next_gains(jnp.ones(8, int), 0, extra_time=100.0)
    assert not replace(crowd, gains=gains).prices(4, 64).active
    assert Market.of(priced(), text, jnp.arange(1), gains).prices(4, 64).active


def test_costs_are_measured_once_and_a_damaged_table_again(folder, plain, tmp_path, monkeypatch):
    def by_rows():
        return small_engine(folder, tree_size=None)._core.runner.weights.costs.target.by_rows

    monkeypatch.setattr(saved, "folder", tmp_path.joinpath)
    measured, [file] = by_rows(), tmp_path.glob("costs/*")
    timed = np.float32(json.loads(file.read_text()))
    np.testing.assert_allclose(measured, costs._pass_cost(plain.config, 1, timed, 48).by_rows)
    assert (np.diff(measured) >= 0).all()

    file.write_text(json.dumps([2 * rows for rows in costs.CPU_ROWS]))
    np.testing.assert_allclose(by_rows()[1:], 2 * np.arange(1, 49))
    for damage in "[1, 2", "[1, 2]", "[-1]", "{}", "null", "[Infinity]":
        file.write_text(damage)
        assert 0 < by_rows()[1] < 1
