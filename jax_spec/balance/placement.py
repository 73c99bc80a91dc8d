"""Which slot holds which expert. Slot `j` of rank `r` has the id `r * slots_per_rank + j`."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int32
from numpy.typing import ArrayLike

from jax_spec.balance.tables import tally
from jax_spec.pytree import pytree, static


@pytree
class Meta:
    """The shape of a layer and of the devices under it."""

    experts: int = static()
    top_k: int = static()
    ranks: int = static()
    slots_per_rank: int = static()
    nodes: int = static(default=1)  # runs of consecutive ranks
    groups: int = static(default=1)  # runs of consecutive experts

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not isinstance(value, int | np.integer) or value < 1:
                raise ValueError(f"{name} must be a positive integer, not {value!r}")
        if self.top_k > self.experts:
            raise ValueError(f"top_k is {self.top_k}, but there are only {self.experts} experts")
        if self.slots < self.experts:
            raise ValueError(
                f"{self.ranks} ranks of {self.slots_per_rank} slots cannot hold {self.experts} "
                f"experts: slots_per_rank must be at least {-(-self.experts // self.ranks)}"
            )
        if self.ranks % self.nodes:
            raise ValueError(f"{self.ranks} ranks do not divide among {self.nodes} nodes")
        if self.experts % self.groups:
            raise ValueError(f"{self.experts} experts do not divide into {self.groups} groups")

    @property
    def slots(self) -> int:
        """On all ranks together."""
        return self.ranks * self.slots_per_rank

    @property
    def hierarchical(self) -> bool:
        """Whether each group stays on one node, which takes as many groups on every node."""
        return self.nodes > 1 and self.groups % self.nodes == 0


@pytree
class Placement:
    """One layer's tables, or a stack of them that indexes and iterates by layer.

    They are built in NumPy, so planning touches no device; `jit` takes them as operands.
    """

    slot_expert: Int32[Array | np.ndarray, "*layers ranks slots_per_rank"]
    replica_count: Int32[Array | np.ndarray, "*layers experts"]
    replica_start: Int32[Array | np.ndarray, "*layers experts"]  # into `slot_ids`
    slot_ids: Int32[Array | np.ndarray, "*layers slots"]  # by expert, then ascending

    @classmethod
    def of(cls, slot_expert: ArrayLike, experts: int) -> "Placement":
        """On the host: derive the tables of a layout, in which every expert must have a slot."""
        table = np.asarray(slot_expert)
        if table.ndim not in (2, 3) or table.dtype.kind not in "iu" or not table.size:
            raise ValueError(
                "slot_expert must be integers [ranks, slots_per_rank], or a stack of them, "
                f"not {table.dtype}{list(table.shape)}"
            )
        if (unknown := table[(table < 0) | (table >= experts)]).size:
            raise ValueError(f"a slot holds expert {unknown[0]}, but there are {experts} experts")
        flat = table.reshape(*table.shape[:-2], -1).astype(np.int32)
        if experts > flat.shape[-1]:
            raise ValueError(f"{flat.shape[-1]} slots cannot hold {experts} experts")
        count = tally(flat, experts)
        if not count.all():
            raise ValueError(f"expert {np.nonzero(count == 0)[-1][0]} has no slot")
        tables = table, count, count.cumsum(-1) - count, flat.argsort(-1, kind="stable")
        return cls(*(array.astype(np.int32) for array in tables))

    @classmethod
    def initial(cls, meta: Meta) -> "Placement":
        """Experts in order. A rank's spare slots repeat the next experts of its node."""
        nodes = meta.nodes if meta.hierarchical else 1
        experts, ranks = meta.experts // nodes, meta.ranks // nodes
        node, rank, slot = np.indices((nodes, ranks, meta.slots_per_rank))
        table = node * experts + (rank * experts // ranks + slot) % experts
        return cls.of(table.reshape(meta.ranks, -1), meta.experts)

    @staticmethod
    def stack(layers: Iterable["Placement"]) -> "Placement":
        """One placement per layer, along a new leading axis."""
        return jax.tree.map(lambda *leaves: np.stack(leaves), *layers)

    @property
    def experts(self) -> int:
        """How many there are, replicas not counted."""
        return self.replica_count.shape[-1]

    def __getitem__(self, layer: Any) -> "Placement":
        if self.slot_expert.ndim == 2:
            raise TypeError("this is one layer's placement, not a stack or a list of them")
        return jax.tree.map(lambda leaf: leaf[layer], self)

    def __iter__(self) -> Iterator["Placement"]:
        return (self[layer] for layer in range(len(self.slot_expert)))

    def check(self, meta: Meta, layers: tuple[int, ...] = ()) -> None:
        """Raise unless these are tables for `meta`, stacked to the shape `layers`."""
        shape = (*layers, meta.ranks, meta.slots_per_rank)
        if (self.experts, self.slot_expert.shape) != (meta.experts, shape):
            raise ValueError(
                f"the placement has {self.experts} experts in {list(self.slot_expert.shape)} "
                f"slots, where {meta.experts} in {list(shape)} are needed"
            )
