"""Each of the five systems as a function inside a jitted loop, at a usual size and at ten times it.

python -m benchmarks.systems
"""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import machine
from jax_spec import SamplingParams, balance, decode, ragged
from jax_spec.kernels.probe import best_seconds
from jax_spec.tree import Tree, TreeBuffers
from jax_spec.workspace import Workspace

TRIPS = 20


def in_a_loop(step, state, *operands) -> float:
    """Seconds per `step(state, trip, *operands)`."""

    @jax.jit(donate_argnums=0)
    def loop(state, *operands):
        return jax.lax.fori_loop(0, TRIPS, lambda trip, state: step(state, trip, *operands), state)

    def run():
        nonlocal state
        state = loop(state, *operands)
        return state

    state, operands = jax.tree.map(jnp.array, (state, operands))
    return best_seconds(run) / TRIPS


def workspace(n: int) -> float:
    """Workspace: allocate, store, read and free 4 hidden states of 2,048 per request"""

    def step(state, trip):
        pool, slots = state[0].allocate(4 * n)
        pool = pool.scatter_hidden(slots, state[1])
        return pool.free(slots), pool.gather_hidden(slots[::-1])

    return in_a_loop(
        step, (Workspace.init(32 * n, hidden_size=2048), np.ones((4 * n, 2048), np.float32))
    )


def buffers(n: int) -> float:
    """EAGLE buffers: store trees of 64 nodes with their masks, and pack them"""

    def step(state, trip):
        slots = (jnp.arange(n) + trip) % n
        stored = state[0].unpack(slots, state[1].tree, vocab_size=9)
        return stored, stored.pack(slots[::-1], slots >= 0)

    trees = TreeBuffers.of(Tree.of(np.ones((n, 64)), (np.arange(64)[None] - 1) // 2))
    return in_a_loop(step, (trees, trees))


def decoding(n: int) -> float:
    """Decode layer: top-p over 49,152 tokens, with a penalty"""
    limits, rng = decode.Limits(vocab_size=49152, max_len=512), np.random.default_rng(0)
    params = SamplingParams(temperature=0.8, top_p=0.9, repetition_penalty=1.1, max_tokens=None)
    requests = decode.prepare(limits, rng.integers(49152, size=(n, 100)), params)
    state = decode.setup(decode.init(n, limits), np.arange(n), requests)
    logits = 3 * rng.standard_normal((n, 49152), np.float32)
    return in_a_loop(lambda state, trip, logits: decode.step(state, logits)[0], state, logits)


def atoms(n: int) -> float:
    """Atoms: cut a mix of decodes, trees and prompt chunks"""

    def step(atoms, trip, counts):
        return ragged.build_atoms(
            counts, atoms.total_extent[:n] % 999, q_block=24, kv_block=16, max_atoms=4 * n
        )

    counts = np.resize(np.int32([1, 16, 1, 200]), n)
    return in_a_loop(
        step, ragged.build_atoms(counts, counts, q_block=24, kv_block=16, max_atoms=4 * n), counts
    )


def routing(n: int) -> float:
    """Load balancer: count and route 16 rows per request, each to 8 of 256 experts"""
    rng = np.random.default_rng(0)
    placement = balance.plan(rng.lognormal(size=256), ranks=32, slots_per_rank=9)

    def step(state, trip, placement):
        slots = balance.route(placement, state[0], trip)
        return slots % 256, state[1] + balance.count(state[0], 256)

    return in_a_loop(
        step, (rng.integers(256, size=(16 * n, 8)), np.zeros(256, np.int32)), placement
    )


if __name__ == "__main__":
    print(f"{machine.cpu_name()}, {machine.threads()} threads\n")
    print("| Microseconds per call | 1 request | 64 | 640 |\n|---|---|---|---|")
    for system in workspace, buffers, decoding, atoms, routing:
        times = (f"{1e6 * system(n):,.1f}" for n in (1, 64, 640))
        print(f"| {system.__doc__}", *times, sep=" | ", end=" |\n", flush=True)
