"""Frozen dataclasses as pytrees, and the few operations on them that every part needs."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

T = TypeVar("T")


def static(**options: Any) -> Any:
    """Mark a field that is compiled in instead of traced."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that JAX can trace."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


def take(table: T, slots: Int[Array, "..."]) -> T:
    """Read rows of every leaf. A negative slot reads row 0."""
    return jax.tree.map(lambda leaf: jnp.take(leaf, slots, axis=0, mode="clip"), table)


def put(table: T, slots: Int[Array, "..."], rows: Any) -> T:
    """Write rows of every leaf. A negative slot writes nothing."""

    def write(leaf: Array, new: Array) -> Array:
        return leaf.at[slots].set(new, mode="drop", wrap_negative_indices=False)

    return jax.tree.map(write, table, rows)


def pick(table: T, columns: Int[Array, "n m"]) -> T:
    """Read `leaf[i, columns[i, j]]` of every leaf, clamping the columns."""
    return jax.vmap(take)(table, columns)


def only(wanted: Bool[Array, "..."], slots: Int[Array, "..."]) -> Int[Array, "..."]:
    """Replace the slots that are not wanted by -1, which everything here skips."""
    return jnp.where(wanted, slots, -1)


def nbytes(tree: Any) -> int:
    """The size of all leaves together."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
