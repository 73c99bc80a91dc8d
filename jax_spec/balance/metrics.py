"""What a placement achieves and what a change of it costs, on the host."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from jax_spec.balance.placement import Placement


class Balancedness(NamedTuple):
    """Mean over max of the load per rank: 1 when even or idle, 1 / ranks at worst."""

    per_layer: Float[np.ndarray, "*layers"]
    combined: float  # the sum of means over the sum of maxima, as layers run one after another


def rank_load(placement: Placement, load: ArrayLike) -> Float[np.ndarray, "... ranks"]:
    """Split `load[..., experts]` evenly over replicas. It broadcasts against a stack of layers."""
    table = np.asarray(placement.slot_expert)
    weight = np.asarray(load, np.float64) / np.asarray(placement.replica_count)
    slots = table.reshape(*table.shape[:-2], -1)
    slots = np.broadcast_to(slots, (*weight.shape[:-1], slots.shape[-1]))
    return (
        np.take_along_axis(weight, slots, -1).reshape(*slots.shape[:-1], *table.shape[-2:]).sum(-1)
    )


def balancedness(placement: Placement, load: ArrayLike) -> Balancedness:
    """How evenly `placement` spreads `load[..., experts]`."""
    ranks = rank_load(placement, load)
    mean, top = ranks.mean(-1), ranks.max(-1)
    return Balancedness(_ratio(mean, top), float(_ratio(mean.sum(), top.sum())))


def moves(old: Placement, new: Placement) -> Int[np.ndarray, "*layers"]:
    """How many slots get another expert."""
    return (np.asarray(old.slot_expert) != np.asarray(new.slot_expert)).sum((-2, -1))


def _ratio(mean: np.ndarray, top: np.ndarray) -> np.ndarray:
    return np.divide(mean, top, out=np.ones(np.shape(top)), where=top > 0)
