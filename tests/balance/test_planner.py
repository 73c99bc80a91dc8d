import itertools

import numpy as np
import pytest

from jax_spec.balance import Meta, Placement, balancedness, moves, plan, rank_load


def greedy(load, ranks, width):
    """The rule to beat, one step at a time."""
    count, experts = [1] * len(load), range(len(load))
    for _ in range(ranks * width - len(load)):
        count[max(experts, key=lambda e: (load[e] / count[e], e))] += 1
    table, total = [[] for _ in range(ranks)], [0.0] * ranks
    for expert in sorted(experts, key=lambda e: -load[e] / count[e]):
        for _ in range(count[expert]):
            rank = min((r for r in range(ranks) if len(table[r]) < width), key=total.__getitem__)
            table[rank].append(expert)
            total[rank] += load[expert] / count[expert]
    return table


def greedy_stack(load, ranks, width):
    return Placement.of([greedy(row, ranks, width) for row in load.tolist()], load.shape[1])


def excess(placement, load):
    return 1 / balancedness(placement, load).per_layer - 1


def test_never_above_the_greedy_rule_even_with_ties_and_zeros(rng):
    for experts, ranks, width in itertools.product((1, 5, 12), (1, 3, 12), (1, 2, 3, 5, 13)):
        if ranks * width >= experts:
            load = rng.integers(0, 4, (12, experts)) ** 3
            bar = excess(greedy_stack(load, ranks, width), load) + 1e-9
            for current in None, greedy_stack(rng.random(load.shape), ranks, width):
                new = plan(load, ranks=ranks, slots_per_rank=width, current=current, min_gain=0)
                assert (excess(new, load) <= bar).all()


@pytest.mark.parametrize(
    ("experts", "ranks", "width", "spread"),
    [(32, 4, 8, 0.5), (32, 8, 5, 1), (64, 16, 5, 1.5), (256, 32, 9, 1), (256, 144, 4, 1)],
)
def test_half_the_excess_and_half_the_moves(rng, experts, ranks, width, spread):
    load = rng.lognormal(0, spread, (2048 // experts, experts))
    later = load * rng.lognormal(0, 0.1, load.shape)
    theirs, their_next = greedy_stack(load, ranks, width), greedy_stack(later, ranks, width)
    ours = plan(load, ranks=ranks, slots_per_rank=width)
    our_next = plan(later, ranks=ranks, slots_per_rank=width, current=ours)
    assert excess(ours, load).mean() <= excess(theirs, load).mean() / 2
    assert moves(ours, our_next).sum() <= moves(theirs, their_next).sum() / 2
    assert (0.98 * (1 + excess(our_next, later)) <= 1 + excess(their_next, later)).all()


def test_replicas_go_to_different_ranks(rng):
    def doubled(placement):
        return (np.diff(np.sort(placement.slot_expert)) == 0).sum()

    load = rng.lognormal(0, 1, (32, 64))
    ours, theirs = plan(load, ranks=8, slots_per_rank=9), greedy_stack(load, 8, 9)
    assert doubled(ours) == 0 < doubled(theirs)


@pytest.mark.parametrize("nodes", [1, 2])
def test_experts_that_stay_on_a_rank_keep_their_slots(rng, nodes):
    layout = {"ranks": 4, "slots_per_rank": 6, "nodes": nodes, "groups": 4}
    old = Placement.of(
        rng.permuted(np.tile(np.arange(24) % 8, (20, 1)), axis=1).reshape(-1, 4, 6), 8
    )
    new = plan(rng.lognormal(0, 1, (20, 8)), current=old, **layout)
    assert moves(old, new).all()
    for before, after in zip(*(p.slot_expert.reshape(-1, 6) for p in (old, new)), strict=True):
        assert set(before[before != after]).isdisjoint(after[before != after])


def test_nothing_moves_for_a_small_gain_or_no_load():
    old = Placement.of([[1, 0], [3, 2]], 4)

    def moved(load, **options):
        return moves(old, plan(load, ranks=2, slots_per_rank=2, current=old, **options))

    assert moved([101, 101, 99, 99]) == moved([0, 0, 0, 0], min_gain=0) == 0
    assert moved([101, 101, 99, 99], min_gain=0.005) == moved([103, 103, 97, 97]) == 2


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_layer_gets_the_same_plan_alone_and_in_a_stack(rng, nodes):
    layout = {"ranks": 8, "slots_per_rank": 4, "nodes": nodes, "groups": 4}
    load = rng.lognormal(0, 1.5, (6, 24))
    old = plan(load[::-1], **layout)
    for row, start, new in zip(load, old, plan(load, current=old, **layout), strict=True):
        assert moves(plan(row, current=start, **layout), new) == 0


def test_groups_stay_on_one_node_whatever_the_start(rng):
    layout = {"ranks": 8, "slots_per_rank": 5, "nodes": 2, "groups": 8}
    load = rng.lognormal(0, 0.7, (16, 32))
    initial = Placement.stack([Placement.initial(Meta(32, 1, **layout))] * 16)
    scattered = plan(load, ranks=8, slots_per_rank=5)
    plans = [plan(load, current=start, **layout) for start in (None, initial, scattered)]
    for placement in initial, *plans:
        for left, right in placement.slot_expert.reshape(16, 2, -1) // 4:
            assert len(set(left)) == len(set(right)) == 4
    for placement in plans:
        assert excess(placement, load).mean() < excess(initial, load).mean() / 4
    assert not moves(plans[0], plan(load * 3, current=plans[0], **layout)).any()


def test_groups_that_do_not_divide_among_nodes_are_placed_freely(rng):
    load, layout = rng.random(6), {"ranks": 4, "slots_per_rank": 2}
    assert moves(plan(load, nodes=2, groups=3, **layout), plan(load, **layout)) == 0


def test_balancedness_is_mean_over_max():
    stack = Placement.of([[[0, 1], [0, 2]], [[0, 1], [2, 2]], [[0, 1], [2, 2]]], 3)
    load = [[100, 100, 0], [40, 60, 100], [0, 0, 0]]
    assert rank_load(stack, load).tolist() == [[150, 50], [100, 100], [0, 0]]
    per_layer, combined = balancedness(stack, load)
    assert [*per_layer, combined] == [2 / 3, 1, 1, 0.8]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"slots_per_rank": 1}, "slots_per_rank must be at least 2"),
        ({"ranks": 0}, "ranks must be a positive integer"),
        ({"nodes": 3}, "among 3 nodes"),
        ({"groups": 3}, "into 3 groups"),
        ({"load": [1, 2, np.nan, 4]}, "finite"),
        ({"load": [1, 2, -3, 4]}, "negative"),
        ({"load": []}, "load must be"),
        ({"min_gain": 1}, "min_gain"),
        ({"current": Placement.of([[0, 1, 2, 3]], 4)}, r"\[2, 2\] are needed"),
    ],
)
def test_what_cannot_work_is_refused(options, reason):
    with pytest.raises(ValueError, match=reason):
        plan(**{"load": [1, 2, 3, 4], "ranks": 2, "slots_per_rank": 2} | options)
