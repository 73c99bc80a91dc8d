"""The planner's three steps: replicate, fill and swap.

Each works on a batch of independent problems, since NumPy's cost is per call at these sizes.
"""

import numpy as np
from jaxtyping import Float, Int

from jax_spec.balance.tables import Loads, Tables, flat, occurrence, per_slot, slot_load, tally

Counts = Int[np.ndarray, "n experts"]
ROUNDING = 1e-12  # relative differences in load below this are ties


def replicate(load: Loads, slots: int) -> Counts:
    """Give each spare slot to the expert with the heaviest replicas, the last one on a tie."""
    load, row = load[:, ::-1], np.arange(len(load))
    count, weight = np.ones(load.shape, int), load.copy()
    for _ in range(slots - load.shape[1]):
        hottest = row, weight.argmax(1)
        count[hottest] += 1
        weight[hottest] = load[hottest] / count[hottest]
    return count[:, ::-1]


def fill(tables: Tables, load: Loads, count: Counts, *, apart: bool) -> Tables:
    """Drop the replicas beyond `count`, and add the missing ones, heaviest first.

    Each goes to the lightest rank with room; with `apart`, preferably one without that expert.
    """
    (n, experts), weight = load.shape, load / count
    surplus = occurrence(flat(tables)).reshape(tables.shape) >= per_slot(count, tables)
    tables = np.sort(np.where(surplus, -1, tables))  # the empty slots come first
    room, held = (tables < 0).sum(-1), tally(tables, experts) > 0
    total = np.where(room, (per_slot(weight, tables) * (tables >= 0)).sum(-1), np.inf)
    penalty = apart * 2 * load.sum(1, keepdims=True)

    order = np.argsort(-weight, kind="stable")
    missing = np.take_along_axis(count - tally(flat(tables), experts), order, 1)
    queued = np.arange(room.sum(1).max()) < room.sum(1)[:, None]
    queue = np.zeros(queued.shape, int)
    queue[queued] = order.ravel().repeat(missing.ravel())

    for live, column in zip(queued.T, queue.T, strict=True):
        row, expert = np.arange(n)[live], column[live]
        rank = (total[row] + penalty[row] * held[row, :, expert]).argmin(1)
        room[row, rank] = left = room[row, rank] - 1
        tables[row, rank, left], held[row, rank, expert] = expert, True
        total[row, rank] += np.where(left, weight[row, expert], np.inf)
    return tables[..., ::-1]


def swap(tables: Tables, load: Loads, goal: Float[np.ndarray, " n"]) -> Tables:
    """Make the best exchange with the heaviest rank, until it is down to `goal` or none helps.

    No exchange brings an expert to a rank that has it already.
    """
    tables, weight, held = tables.copy(), slot_load(tables, load), tally(tables, load.shape[1])
    total, width = weight.sum(-1), tables.shape[-1]
    row = np.arange(len(tables))
    while len(row := row[total[row].max(1) > goal[row]]):
        each, top = np.arange(len(row)), total[row].argmax(1)
        # Shifting d from a rank to one that is 2h lighter lowers the pair's peak by h - |d - h|.
        half = ((total[row, top, None] - total[row]) / 2).repeat(width, 1)
        ideal = flat(weight[row]) + half
        ideal[per_slot(held[row, top] > 0, flat(tables[row]))] = -np.inf
        offered = np.where(
            held[row[:, None], :, tables[row, top]], np.inf, weight[row, top, :, None]
        )
        miss = offered.repeat(width, 2)  # [row, the heaviest rank's slot, any slot]
        miss -= ideal[:, None]
        gain = half - np.abs(miss, out=miss).min(1)
        theirs = gain.argmax(1)
        ours = miss[each, :, theirs].argmin(1)

        helps = gain[each, theirs] > ROUNDING * total[row, top]
        row, top, ours, theirs = row[helps], top[helps], ours[helps], theirs[helps]
        a, b = (row, top, ours), (row, *np.divmod(theirs, width))
        for array in tables, weight:
            array[a], array[b] = array[b], array[a]
        for here, there in (a, b), (b, a):
            held[*here[:2], tables[here]] += 1
            held[*here[:2], tables[there]] -= 1
            total[here[:2]] = weight[here[:2]].sum(-1)
    return tables
