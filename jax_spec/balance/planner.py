"""From expert loads to a placement: on the host, and the same on every process.

TensorRT-LLM's greedy rule sets the bar, and a swap search goes below it. The hierarchical policy is
that of DeepSeek's EPLB.
"""

import numpy as np
from jaxtyping import Bool
from numpy.typing import ArrayLike

from jax_spec.balance.placement import Meta, Placement
from jax_spec.balance.search import ROUNDING, Counts, fill, replicate, swap
from jax_spec.balance.tables import Loads, Tables, choose, flat, keep_slots, peak, per_slot, tally

MIN_GAIN = 0.02
# A search stops at this share of the greedy rule's excess over the mean. A repair settles for more,
# since each of its swaps moves two experts.
FRESH_GOAL, REPAIR_GOAL = 0.2, 0.4


def plan(
    load: ArrayLike,
    *,
    ranks: int,
    slots_per_rank: int,
    nodes: int = 1,
    groups: int = 1,
    current: Placement | None = None,
    min_gain: float = MIN_GAIN,
) -> Placement:
    """Place experts with the given `load[experts]`, or a stack of layers for `[layers, experts]`.

    From `current`, few experts move, and none unless that takes more than the share `min_gain` off
    the heaviest rank. If `groups` divide among `nodes`, each group stays on one node.
    """
    load = np.asarray(load, np.float64)
    if load.ndim not in (1, 2) or not load.size:
        raise ValueError(f"load must be [experts] or [layers, experts], not {list(load.shape)}")
    if not (np.isfinite(load) & (load >= 0)).all():
        raise ValueError("load must be finite and not negative")
    check_gain(min_gain)
    meta, layers = Meta(load.shape[-1], 1, ranks, slots_per_rank, nodes, groups), load.shape[:-1]
    load = load.reshape(-1, meta.experts)

    if current is None:
        old = np.full((len(load), ranks, slots_per_rank), -1)
    else:
        current.check(meta, layers)
        old = np.asarray(current.slot_expert).reshape(-1, ranks, slots_per_rank)
    # Knowing nothing, expect an even load, and let the first experts have the spare slots.
    idle = load.sum(1) == 0
    load = np.where(idle[:, None], np.linspace(1 + 1e-9, 1, meta.experts), load)
    new = _by_node(meta, load, old, min_gain) if meta.hierarchical else _place(load, old, min_gain)
    if current is not None:
        new = choose(idle, old, keep_slots(old, new))
    return Placement.of(new.reshape(*layers, ranks, slots_per_rank), meta.experts)


def check_gain(min_gain: float) -> None:
    if not 0 <= min_gain < 1:
        raise ValueError(f"min_gain must be at least 0 and below 1, not {min_gain}")


def _place(load: Loads, old: Tables, min_gain: float) -> Tables:
    """Take the cheapest that is good enough: `old` as it is, `old` repaired, or a fresh start."""
    slots, experts = old[0].size, load.shape[1]
    count = replicate(load, slots)
    greedy = fill(np.full_like(old, -1), load, count, apart=False)
    mean, bar = load.sum(1) / old.shape[1], peak(greedy, load)
    fresh = flat(old).max(1) < 0
    goal = mean + (bar - mean) * np.where(fresh, FRESH_GOAL, REPAIR_GOAL)
    slack = np.where(fresh, 0, min_gain)
    new = swap(fill(old, load, count, apart=True), load, goal)

    def retry(rows: Bool[np.ndarray, " n"], start: Tables, count: Counts) -> None:
        if rows.any():
            part = load[rows]
            other = swap(fill(start[rows], part, count[rows], apart=True), part, goal[rows])
            better = _gains(peak(new[rows], part), peak(other, part), slack[rows])
            new[rows] = choose(better, other, new[rows])

    # Swaps stall among hot replicas that all weigh the same. Splitting cold experts instead leaves
    # other weights, and lighter neighbours for them.
    for cold in sorted({min(-(-(slots - experts) // part), experts) for part in (4, 2)} - {0}):
        other = replicate(load, slots - cold) + (load.argsort(kind="stable").argsort() < cold)
        hope = np.maximum((mean + bar) / 2, (load / other).max(1))
        retry(_gains(peak(new, load), hope, slack), old, other)
    # A search can stall above the bar. One that starts on it cannot.
    retry(_gains(peak(new, load), bar, slack), greedy, count)

    whole = (flat(old).min(1) >= 0) & tally(flat(old), experts).all(1)
    worthwhile = _gains(peak(old, load), np.minimum(peak(new, load), bar), min_gain)
    return choose(whole & ~worthwhile, old, new)


def _by_node(meta: Meta, load: Loads, old: Tables, min_gain: float) -> Tables:
    """Place groups on nodes as if they were experts on ranks, then plan each node alone."""
    n, size, per_node = len(load), meta.experts // meta.groups, meta.groups // meta.nodes
    present = tally(old.reshape(n, meta.nodes, -1) // size, meta.groups)
    homes = np.argsort(-present, kind="stable")[..., :per_node]
    homes = choose(flat(old).max(1) >= 0, homes, np.full_like(homes, -1))
    homes = np.sort(_place(load.reshape(n, -1, size).sum(-1), homes, min_gain))

    # One problem per layer and node, in which experts go by their place among the node's members.
    members = (homes[..., None] * size + np.arange(size)).reshape(n * meta.nodes, -1)
    local = np.full((len(members), meta.experts + 1), -1)  # the last column serves empty slots
    np.put_along_axis(local, members, np.arange(members.shape[1]), 1)
    start = per_slot(local, old.reshape(len(members), -1, meta.slots_per_rank))
    new = _place(per_slot(load.repeat(meta.nodes, 0), members), start, min_gain)
    new = per_slot(members, new).reshape(old.shape)

    # Evening out a node gains nothing while another one has the heaviest rank.
    confined = ((present > 0).sum(1) == 1).all(1)
    return choose(confined & ~_gains(peak(old, load), peak(new, load), min_gain), old, new)


def _gains(before: np.ndarray, after: np.ndarray, share: np.ndarray | float) -> np.ndarray:
    return after < before * (1 - share - ROUNDING)
