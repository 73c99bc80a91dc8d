import threading
from contextlib import closing

import numpy as np
import pytest

from jax_spec.balance import Balancer, Meta, Placement, Schedule, balancer, moves, plan

META = Meta(experts=16, top_k=2, ranks=4, slots_per_rank=5)
INITIAL = Placement.initial(META)


def run(schedule, loads, paused=()):
    with closing(Balancer(META, [INITIAL] * loads.shape[1], schedule)) as planner:
        return [planner.step(load, pause=step in paused) for step, load in enumerate(loads)]


@pytest.mark.parametrize(
    ("schedule", "paused", "expected"),
    [
        (Schedule(3, warm_up=0, rest=0, delay=0), [1], ["024", "", "13", "024", "13", "024"]),
        (Schedule(3, warm_up=1, rest=1, delay=1), [], ["", "", "024", "13", "", "024"]),
        (Schedule(9, warm_up=0, rest=9, delay=2), [2, 3], ["", "", "", "", "01234", ""]),
        (Schedule(0, warm_up=0, rest=0, delay=0), [], [""] * 6),
    ],
)
def test_layers_change_at_the_steps_of_the_schedule(rng, schedule, paused, expected):
    steps = run(schedule, rng.lognormal(0, 1, (6, 5, 16)), paused)
    assert ["".join(str(layer) for layer, _ in updates) for updates in steps] == expected


def test_each_plan_builds_on_the_last_even_before_that_is_handed_over(rng):
    loads, expected = rng.lognormal(0, 1, (8, 1, 16)), INITIAL
    steps = run(Schedule(1, warm_up=0, rest=0, delay=3), loads)
    for [load], [(_, placement)] in zip(loads[:-3], steps[3:], strict=True):
        expected = plan(load, ranks=4, slots_per_rank=5, current=expected)
        assert moves(placement, expected) == 0


def test_a_layer_that_stays_is_not_reported(rng):
    steps = run(Schedule(1, warm_up=0, rest=0, delay=0), rng.random((1, 1, 16)).repeat(3, 0))
    assert list(map(len, steps)) == [1, 0, 0]


def test_steps_go_on_while_a_plan_is_made_from_a_copy_of_the_load(rng, monkeypatch):
    released = threading.Event()

    def slow(*args, **options):
        assert released.wait(10)
        return plan(*args, **options)

    monkeypatch.setattr(balancer, "plan", slow)
    load = rng.lognormal(0, 1, (1, 16))
    expected = plan(load[0], ranks=4, slots_per_rank=5, current=INITIAL)
    with closing(Balancer(META, [INITIAL], Schedule(warm_up=0, delay=2))) as planner:
        assert planner.step(load) == planner.step(load) == []
        load[:] = 0
        released.set()
        planner.step(load)
    assert moves(planner.placements[0], expected) == 0
    assert (planner.signal.step, planner.signal.disabled) == (3, True)


def test_bad_input_reaches_the_caller():
    with pytest.raises(ValueError, match="finite"):
        run(Schedule(warm_up=0, delay=1), np.full((2, 1, 16), np.nan))
    with pytest.raises(ValueError, match="shape"):
        run(Schedule(), np.ones((1, 1, 15)))
    with pytest.raises(ValueError, match="delay"):
        Schedule(delay=-1)
