"""What a layer does inside `jit`: count the experts that tokens chose, and pick their replicas.

An id outside [0, experts), such as -1 for padding, is never counted and reaches no slot.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float32, Int, Int32

from jax_spec.balance.placement import Placement
from jax_spec.pytree import pytree, static, take


def count(expert_ids: Int[Array, "*tokens k"], experts: int) -> Int32[Array, " experts"]:
    """How many tokens chose each expert."""
    zeros = jnp.zeros(experts, jnp.int32)
    return zeros.at[jnp.ravel(expert_ids)].add(1, mode="drop", wrap_negative_indices=False)


def route(
    placement: Placement, expert_ids: Int[Array, "*tokens k"], offset: ArrayLike = 0
) -> Int32[Array, "*tokens k"]:
    """Deal each expert's tokens to its replicas in turn. An invalid id gets the number of slots.

    `offset` says which replica goes first. Pass the step number, so that lone tokens take turns
    too, plus the rank where ranks hold different tokens.
    """
    ids = jnp.ravel(expert_ids).astype(jnp.int32)
    valid = (ids >= 0) & (ids < placement.experts)
    order = jnp.argsort(jnp.where(valid, ids, placement.experts), stable=True)
    place = jnp.zeros_like(ids).at[order].set(jnp.arange(len(ids), dtype=jnp.int32))
    counts = count(ids, placement.experts)
    ahead, start, replicas = take(
        (jnp.cumsum(counts) - counts, placement.replica_start, placement.replica_count), ids
    )
    slots = take(placement.slot_ids, start + (place - ahead + offset % replicas) % replicas)
    return jnp.where(valid, slots, len(placement.slot_ids)).reshape(jnp.shape(expert_ids))


@pytree
class Statistics:
    """Decayed load: a steady count of c per step tends to c / (1 - decay)."""

    load: Float32[Array, "*layers experts"]
    tokens: Int32[Array, "*layers experts"]  # this step's counts so far
    decay: float = static(default=0.95)

    @classmethod
    def init(cls, *shape: int, decay: float = 0.95) -> "Statistics":
        """No load yet, for `(experts)` or `(layers, experts)`."""
        if not 0 <= decay <= 1:
            raise ValueError(f"decay must be between 0 and 1, not {decay}")
        return cls(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32), decay)

    def add(
        self,
        counts: Int[Array, "*layers experts"],
        *,
        first: ArrayLike = True,
        last: ArrayLike = True,
        skip: ArrayLike = False,
    ) -> "Statistics":
        """Take one stage's counts, summed over all ranks. By default the stage is the whole step.

        The step's counts start anew at its `first` stage and enter the load at its `last`. With
        `skip` the load stays as it is, without decay.
        """
        if counts.shape != self.tokens.shape:
            raise ValueError(f"counts must have the shape {self.tokens.shape}, not {counts.shape}")
        tokens = jnp.where(first, 0, self.tokens) + jnp.where(skip, 0, counts).astype(jnp.int32)
        load = jnp.where(last, self.load * self.decay + tokens.astype(jnp.float32), self.load)
        return replace(self, load=jnp.where(skip, self.load, load), tokens=tokens)
