"""NumPy operations on batches of slot-to-expert tables, in which -1 marks an empty slot."""

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

Tables = Int[np.ndarray, "n ranks slots_per_rank"]
Loads = Float[np.ndarray, "n experts"]


def tally(ids: Int[np.ndarray, "*n m"], size: int) -> Int[np.ndarray, "*n size"]:
    """How often each row holds each id."""
    rows = ids.reshape(-1, ids.shape[-1])
    bins = rows + size * np.arange(len(rows))[:, None]
    return np.bincount(bins[rows >= 0], minlength=len(rows) * size).reshape(*ids.shape[:-1], size)


def occurrence(ids: Int[np.ndarray, "*n m"]) -> Int[np.ndarray, "*n m"]:
    """How many equal entries come before each one in its row."""
    order, place = ids.argsort(-1, kind="stable"), np.arange(ids.shape[-1])
    starts = np.diff(np.take_along_axis(ids, order, -1), prepend=-2) != 0
    before = np.empty_like(order)
    np.put_along_axis(before, order, place - np.maximum.accumulate(starts * place, -1), -1)
    return before


def flat(tables: Tables) -> Int[np.ndarray, "n slots"]:
    return tables.reshape(len(tables), -1)


def per_slot(
    values: Shaped[np.ndarray, "n experts"], tables: Int[np.ndarray, "n *slots"]
) -> Shaped[np.ndarray, "n *slots"]:
    """The value of each slot's expert. An empty slot reads the last column of some row."""
    starts = np.arange(0, values.size, values.shape[1])[:, None]
    return values.take(flat(tables) + starts).reshape(tables.shape)


def slot_load(tables: Tables, load: Loads) -> Float[np.ndarray, "n ranks slots_per_rank"]:
    """Replicas share their expert's load evenly."""
    return per_slot(load / np.maximum(tally(flat(tables), load.shape[1]), 1), tables)


def peak(tables: Tables, load: Loads) -> Float[np.ndarray, " n"]:
    """The heaviest rank's load."""
    return slot_load(tables, load).sum(-1).max(-1)


def choose(first: Bool[np.ndarray, " n"], a: Tables, b: Tables) -> Tables:
    return np.where(first[:, None, None], a, b)


def keep_slots(old: Tables, new: Tables) -> Tables:
    """Reorder each rank of `new` so that the experts which stay there keep their slots."""

    def staying(these: Tables, those: Tables) -> Bool[np.ndarray, "n ranks slots_per_rank"]:
        return occurrence(these) < (these[..., None] == those[..., None, :]).sum(-1)

    merged = old.copy()
    merged[~staying(old, new)] = new[~staying(new, old)]  # as many leave a rank as arrive
    return merged
