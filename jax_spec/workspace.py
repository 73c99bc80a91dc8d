"""Ref-counted slots holding draft probabilities and hidden states, after MLC-LLM's workspace.

Slot lists are padded with -1. An operation that cannot be done in full changes nothing but the
status, which keeps the first failure.
"""

import enum
from dataclasses import replace

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int32

from jax_spec.kernels.cache import reserve
from jax_spec.pytree import only, put, pytree, take

Slots = Int32[Array, "*shape"]


class Failure(enum.IntEnum):
    """The values of `Workspace.status`."""

    NONE = 0
    EXHAUSTED = 1
    BAD_COUNT = 2
    DOUBLE_FREE = 3


_MESSAGES = {
    Failure.EXHAUSTED: "the workspace ran out of slots: give it a larger capacity",
    Failure.BAD_COUNT: "a workspace slot was allocated with a count below 1",
    Failure.DOUBLE_FREE: "a workspace slot was freed more often than it was held",
}


@pytree
class Workspace:
    """Every slot is either on the stack once, or has a count of at least 1."""

    stack: Int32[Array, " capacity"]  # its first `available` entries are free, the top last
    available: Int32[Array, ""]
    counts: Int32[Array, " capacity"]
    status: Int32[Array, ""]
    probs: Float32[Array, "capacity vocab"]
    hidden: Float[Array, "capacity hidden"]

    @classmethod
    def init(
        cls,
        capacity: int,
        *,
        vocab_size: int = 0,
        hidden_size: int = 0,
        dtype: DTypeLike = jnp.float32,
    ) -> "Workspace":
        """All slots free. Rows are unspecified until they are scattered to."""
        stack = jnp.arange(capacity, dtype=jnp.int32)
        tables = (
            reserve((capacity, vocab_size), jnp.float32),
            reserve((capacity, hidden_size), dtype),
        )
        return cls(
            stack, jnp.int32(capacity), jnp.zeros_like(stack), jnp.int32(Failure.NONE), *tables
        )

    def _noting(self, failure: Failure, happened: Bool[Array, ""]) -> "Workspace":
        return replace(
            self, status=jnp.where(happened & (self.status == 0), jnp.int32(failure), self.status)
        )

    def allocate(
        self, wanted: int | Bool[Array, "*shape"], counts: Int32[Array, "*shape"] | int = 1
    ) -> tuple["Workspace", Slots]:
        """Pop that many slots, or one for each true entry. The slot freed last comes first."""
        mask = jnp.ones(wanted, bool) if isinstance(wanted, int) else jnp.asarray(wanted)
        counts = jnp.asarray(counts, jnp.int32)
        if mask.dtype != bool or counts.shape not in ((), mask.shape):
            raise ValueError(
                f"allocate takes a number or a mask, and counts of its shape {mask.shape}"
            )
        short, bad = mask.sum() > self.available, (mask & (counts < 1)).any()
        mask &= ~(short | bad)
        slots = only(mask, take(self.stack, self.available - jnp.cumsum(mask).reshape(mask.shape)))
        pool = replace(
            self,
            available=self.available - mask.sum(dtype=jnp.int32),
            counts=put(self.counts, slots, counts),
        )
        return pool._noting(Failure.EXHAUSTED, short)._noting(Failure.BAD_COUNT, bad), slots

    def free(self, slots: Slots) -> "Workspace":
        """Drop one reference per entry, in order. A slot with none left goes on the stack."""
        slots = jnp.asarray(slots, jnp.int32).ravel()
        order = jnp.arange(len(slots), dtype=jnp.int32)
        listed = (
            jnp.zeros_like(self.counts).at[slots].add(1, mode="drop", wrap_negative_indices=False)
        )
        last = (
            jnp.zeros_like(self.counts)
            .at[slots]
            .max(order, mode="drop", wrap_negative_indices=False)
        )
        bad = (listed > self.counts).any() | ((slots < -1) | (slots >= len(self.counts))).any()
        counts = jnp.where(bad, self.counts, self.counts - listed)
        pushed = ~bad & (slots >= 0) & (take(counts, slots) == 0) & (take(last, slots) == order)
        stack = put(self.stack, only(pushed, self.available + jnp.cumsum(pushed) - 1), slots)
        pool = replace(
            self, stack=stack, available=self.available + pushed.sum(dtype=jnp.int32), counts=counts
        )
        return pool._noting(Failure.DOUBLE_FREE, bad)

    def scatter_probs(self, slots: Slots, rows: Float[Array, "*shape vocab"]) -> "Workspace":
        """Store a distribution in each slot. Padding stores nothing."""
        return replace(self, probs=put(self.probs, jnp.asarray(slots), rows.astype(jnp.float32)))

    def scatter_hidden(self, slots: Slots, rows: Float[Array, "*shape hidden"]) -> "Workspace":
        """Store a hidden state in each slot. Padding stores nothing."""
        return replace(
            self, hidden=put(self.hidden, jnp.asarray(slots), rows.astype(self.hidden.dtype))
        )

    def gather_probs(self, slots: Slots) -> Float32[Array, "*shape vocab"]:
        """Padding reads as zeros."""
        return _gather(self.probs, slots)

    def gather_hidden(self, slots: Slots) -> Float[Array, "*shape hidden"]:
        """Padding reads as zeros."""
        return _gather(self.hidden, slots)

    def check(self) -> None:
        """On the host: raise if any operation has failed."""
        if failure := Failure(int(self.status)):
            raise RuntimeError(_MESSAGES[failure])


def _gather(table: Array, slots: Slots) -> Array:
    return table.at[jnp.asarray(slots)].get(mode="fill", fill_value=0, wrap_negative_indices=False)
