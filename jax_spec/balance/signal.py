"""TensorRT-LLM's signal word as a value: it is passed to a step, so nobody waits on it."""

import enum
from dataclasses import replace

import numpy as np
from jaxtyping import Array, Bool, Int32

from jax_spec.pytree import pytree


class Owner(enum.IntEnum):
    """Who may touch the weights, tables and statistics: the device in a step, else the host."""

    DEVICE = 0
    HOST = 1


@pytree
class Signal:
    """Says who may touch the statistics in this step: the device or the host."""

    step: Int32[Array | np.int32, ""]
    owner: Int32[Array | np.int32, ""]
    skip_statistics: Bool[Array | np.bool_, ""]
    disabled: Bool[Array | np.bool_, ""]

    @classmethod
    def init(cls, *, disabled: bool = False) -> "Signal":
        """Before the first step."""
        return cls(np.int32(0), np.int32(Owner.HOST), np.False_, np.bool_(disabled))

    def to_device(self, *, skip_statistics: bool = False) -> "Signal":
        """Begin the step."""
        skip = np.bool_(skip_statistics)
        return replace(self, owner=np.int32(Owner.DEVICE), skip_statistics=skip)

    def to_host(self) -> "Signal":
        """End the step."""
        return replace(self, step=self.step + 1, owner=np.int32(Owner.HOST))

    @property
    def skip(self) -> Bool[Array | np.bool_, ""]:
        """Whether the device must leave the statistics alone."""
        return self.skip_statistics | self.disabled | (self.owner != np.int32(Owner.DEVICE))
