"""Moving expert weights from device to device, in one program for every change of placement.

`ppermute` needs its pairs at compile time. So the program holds one for each distance around the
ring of devices, and a table says which to run in each round, and on which slots.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int32

from jax_spec.balance.placement import Placement
from jax_spec.pytree import put, take

T = TypeVar("T")


class Rounds(NamedTuple):
    """In round i, device d sends its slot `send[i, d]` to device `d + shift[i]`."""

    used: Int32[np.ndarray, ""]
    shift: Int32[np.ndarray, " slots"]
    send: Int32[np.ndarray, "slots devices"]
    receive: Int32[np.ndarray, "slots devices"]  # -1 discards what arrives


def move_experts(
    weights: T,
    old: Placement,
    new: Placement,
    *,
    mesh: Mesh | None = None,
    axis: str | None = None,
    donate: bool = False,
) -> T:
    """Rearrange one layer's arrays `[slots, ...]` from `old` to `new`, keeping bits and sharding.

    With a mesh, their first axis is sharded over `axis`, and every process makes the same call,
    outside `jit`. With `donate` the result takes over their memory.
    """
    leaves, structure = jax.tree.flatten(weights)
    shapes = [(p.experts, *p.slot_expert.shape) for p in (old, new)]
    if shapes[0] != shapes[1] or len(shapes[0]) != 3:
        raise ValueError(f"old and new must share (experts, ranks, slots_per_rank), not {shapes}")
    slots, devices = old.slot_expert.size, _devices(mesh, axis)
    for leaf in leaves:
        if leaf.shape[:1] != (slots,):
            raise ValueError(f"weights must have {slots} slots first, not the shape {leaf.shape}")
        if mesh is not None and not _is_split(leaf, mesh, axis):
            raise ValueError(f"weights must have their first axis sharded over the mesh's {axis!r}")
    shardings = () if mesh is None else tuple(leaf.sharding for leaf in leaves)
    program = _program(mesh, axis, shardings, donate)
    return jax.tree.unflatten(structure, program(tuple(leaves), _rounds(old, new, devices)))


def _devices(mesh: Mesh | None, axis: str | None) -> int:
    names = (None,) if mesh is None else mesh.axis_names
    if axis not in names:
        raise ValueError(f"axis must name an axis of the mesh, one of {names}, not {axis!r}")
    return 1 if mesh is None else mesh.shape[axis]


def _is_split(leaf: Array | np.ndarray, mesh: Mesh, axis: str | None) -> bool:
    if not (isinstance(leaf, Array) and isinstance(leaf.sharding, NamedSharding)):
        return False
    wanted = NamedSharding(mesh, PartitionSpec(axis, *leaf.sharding.spec[1:]))
    return leaf.sharding.is_equivalent_to(wanted, leaf.ndim)


def _rounds(old: Placement, new: Placement, devices: int) -> Rounds:
    """Fetch each changed slot from its own device if possible, else from the least busy holder."""
    before, after = (np.ravel(np.asarray(p.slot_expert)) for p in (old, new))
    slots, width = len(before), len(before) // devices
    shift, send = np.zeros(slots, np.int32), np.zeros((slots, devices), np.int32)
    receive = np.full_like(send, -1)
    rows: dict[tuple[int, int], int] = {}  # the nth round of a shift
    sent, fetched = Counter[int](), Counter[tuple[int, int]]()
    for slot in np.flatnonzero(before != after).tolist():
        target, place = divmod(slot, width)
        holders = (divmod(s, width) for s in np.flatnonzero(before == after[slot]).tolist())
        _, _, source, held = min((d != target, sent[d], d, s) for d, s in holders)
        distance = (target - source) % devices
        row = rows.setdefault((distance, fetched[source, target]), len(rows))
        shift[row], send[row, source], receive[row, target] = distance, held, place
        sent[source] += source != target
        fetched[source, target] += 1
    return Rounds(np.array(len(rows), np.int32), shift, send, receive)


@functools.cache
def _program(
    mesh: Mesh | None, axis: str | None, shardings: tuple[NamedSharding, ...], donate: bool
) -> Callable[[tuple[Array, ...], Rounds], tuple[Array, ...]]:
    devices = _devices(mesh, axis)
    rings = ([(d, (d + shift) % devices) for d in range(devices)] for shift in range(1, devices))
    hops: list[Callable] = [lambda rows: rows]
    hops += (functools.partial(lax.ppermute, axis_name=axis, perm=ring) for ring in rings)

    def move(leaves: tuple[Array, ...], rounds: Rounds) -> tuple[Array, ...]:
        old, me = tuple(map(_bits, leaves)), 0 if axis is None else lax.axis_index(axis)

        def exchange(i: Array, new: tuple[Array, ...]) -> tuple[Array, ...]:
            shift, send, receive = take(rounds[1:], i)
            return put(new, receive[me], lax.switch(shift, hops, take(old, send[me])))

        new = lax.fori_loop(0, rounds.used, exchange, old)
        return tuple(bits.view(leaf.dtype) for bits, leaf in zip(new, leaves, strict=True))

    donated = (0,) if donate else ()
    if mesh is None:
        return jax.jit(move, donate_argnums=donated)
    specs = tuple(sharding.spec for sharding in shardings)
    sharded = jax.shard_map(
        move, mesh=mesh, in_specs=(specs, PartitionSpec()), out_specs=specs, check_vma=False
    )
    return jax.jit(sharded, out_shardings=shardings, donate_argnums=donated)


def _bits(leaf: Array) -> Array:
    """XLA may copy narrow floats by way of f32, which changes some bit patterns."""
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf.view(f"uint{jnp.finfo(leaf.dtype).bits}")
    return leaf
