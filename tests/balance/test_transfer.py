"""Run as a script, this file checks meshes of eight devices."""

import itertools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jax_spec.balance import Placement, move_experts


def check_moves(dtypes, mesh=None, axis=None, specs=(), donate=False):
    """Move random bits, NaNs among them, through layouts with replicas all over."""
    rng, compiled = np.random.default_rng(0), []
    experts = [rng.integers(0, 256, (10, 4, 512), np.uint8).view(dtype) for dtype in dtypes]
    tables = [rng.permutation([*range(10), *rng.integers(0, 10, 14)]) for _ in range(4)]
    layouts = [Placement.of(table.reshape(8, 3), 10) for table in (*tables, tables[-1])]
    shardings = [NamedSharding(mesh, PartitionSpec(*spec)) for spec in specs] or None
    weights = jax.device_put([array[tables[0]] for array in experts], shardings)

    def listen(event, *_, **__):
        compiled[-1] += event.endswith("backend_compile_duration")

    jax.monitoring.register_event_duration_secs_listener(listen)
    for old, new in itertools.pairwise(layouts):
        compiled.append(0)
        moved = move_experts(weights, old, new, mesh=mesh, axis=axis, donate=donate)
        for before, after, source in zip(weights, moved, experts, strict=True):
            assert (after.dtype, after.sharding) == (before.dtype, before.sharding)
            assert np.asarray(after).tobytes() == source[new.slot_expert].tobytes()
        weights = moved
    jax.monitoring.unregister_event_duration_listener(listen)
    assert compiled == [1, 0, 0, 0]


def test_bits_move_without_a_mesh():
    check_moves([jnp.bfloat16, jnp.float8_e5m2, jnp.float32, jnp.int8])


def test_donated_weights_give_their_memory_to_the_result():
    old, new, weights = Placement.of([[0, 1]], 2), Placement.of([[1, 0]], 2), jnp.eye(2)
    address = weights.unsafe_buffer_pointer()
    moved = move_experts(weights, old, new, donate=True)
    assert (moved.unsafe_buffer_pointer(), moved.tolist()) == (address, [[0, 1], [1, 0]])


def test_weights_and_placements_must_match():
    old = Placement.of([[0, 1]], 2)
    with pytest.raises(ValueError, match="2 slots first"):
        move_experts(jnp.zeros(3), old, old)
    with pytest.raises(ValueError, match="must share"):
        move_experts(jnp.zeros(2), old, Placement.of([[0], [1]], 2))
    with pytest.raises(ValueError, match="axis of the mesh"):
        move_experts(jnp.zeros(2), old, old, axis="expert")


def test_bits_move_between_devices():
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    subprocess.run(
        [sys.executable, "-P", __file__], env=os.environ | devices, check=True, timeout=300
    )


if __name__ == "__main__":
    for size, kind in (8, AxisType.Auto), (4, AxisType.Explicit), (2, AxisType.Auto):
        mesh = jax.make_mesh((8 // size, size), ("tensor", "expert"), (kind, kind))
        specs = [("expert", "tensor"), ("expert", None, "tensor"), ("expert",)]
        check_moves([jnp.bfloat16, jnp.int8, jnp.float32], mesh, "expert", specs, donate=size == 4)

    layout = Placement.of([[0], [1]], 2)
    whole = jax.device_put(np.zeros(2), NamedSharding(mesh, PartitionSpec()))
    with pytest.raises(ValueError, match="first axis sharded"):
        move_experts(whole, layout, layout, mesh=mesh, axis="expert")
