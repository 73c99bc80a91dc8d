from collections import Counter

import jax
import numpy as np

from jax_spec.balance import Placement, Signal, Statistics, count, route

PLACEMENT = Placement.of([[0, 3, 4], [0, 3, 4], [1, 3, 2]], 5)


def test_counts_and_slots_agree_with_a_loop(rng):
    step = jax.jit(lambda placement, ids, offset: (count(ids, 5), route(placement, ids, offset)))
    for offset in 0, 1, 5, 2**31 - 1:
        table = rng.permutation([*range(5), *rng.integers(0, 5, 7)])
        ids = rng.integers(-2, 7, (40, 3))
        seen, expected = Counter(), []
        for expert in ids.ravel().tolist():
            slots = np.flatnonzero(table == expert).tolist() or [12]
            expected.append(slots[(seen[expert] + offset) % len(slots)])
            seen[expert] += 1
        counts, slots = step(Placement.of(table.reshape(4, 3), 5), ids, np.int32(offset))
        assert counts.tolist() == [seen[expert] for expert in range(5)]
        assert slots.tolist() == np.reshape(expected, ids.shape).tolist()
    assert step._cache_size() == 1


def test_lone_tokens_take_turns_over_replicas():
    slots = jax.lax.map(lambda step: route(PLACEMENT, np.array([[3, 0]]), step), np.arange(6))
    assert Counter(slots.ravel().tolist()) == {1: 2, 4: 2, 7: 2, 0: 3, 3: 3}


def test_stages_add_up_and_a_step_decays_once():
    add, statistics, loads = jax.jit(Statistics.add), Statistics.init(1, 1), []
    stages = [(10, 1, 1, 0), (0, 1, 1, 0), (7, 1, 1, 1), (1, 1, 0, 0), (2, 0, 0, 0), (1, 0, 1, 0)]
    for tokens, *flags in stages:
        first, last, skip = map(bool, flags)
        statistics = add(statistics, np.array([[tokens]]), first=first, last=last, skip=skip)
        loads.append(statistics.load.item())
    np.testing.assert_allclose(loads, [10, 9.5, 9.5, 9.5, 9.5, 13.025], rtol=1e-6)


def test_only_a_device_that_owns_the_step_counts():
    skip, host = jax.jit(lambda signal: signal.skip), Signal.init()
    assert not skip(host.to_device())
    assert skip(host.to_device().to_host())
    assert skip(host.to_device(skip_statistics=True))
    assert skip(Signal.init(disabled=True).to_device())
    assert skip._cache_size() == 1
