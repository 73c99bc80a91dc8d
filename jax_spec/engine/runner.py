"""Owns the state on the devices, and runs the Engine's programs on it in a few fixed shapes.

Lists of slots, tables and results have one entry per data replica.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jax_spec import decode, kernels, speculate
from jax_spec.decode import beams
from jax_spec.drafters import Costs
from jax_spec.engine import programs
from jax_spec.engine.devices import OneDevice, Program, Results

Tables = Sequence[np.ndarray]

SAMPLES_PER_ENTRY = 8
ROOM_FOR_DRAFTS = 1.15  # an accelerator pays for a wider shape whether drafts fill it or not


def _bucket(size: int, base: int, largest: int) -> int:
    return min(next(base**power for power in range(32) if base**power >= size), largest)


def _padded(values: Sequence[int], size: int) -> np.ndarray:
    return np.array([*values, *[-1] * (size - len(values))], np.int32)


class Runner:
    def __init__(
        self, devices: OneDevice, shape: programs.Shape, weights: programs.Weights
    ) -> None:
        self.devices, self.shape, self.weights = devices, shape, weights
        self._seconds = np.asarray((weights.costs or Costs.flat()).target.by_rows)
        self._state: speculate.State | None = None
        self._pools: beams.Beams | None = None

    @property
    def state(self) -> speculate.State:
        if self._state is None:
            self._state, _ = self.devices.run(
                programs.init, self.weights, None, [()] * self.devices.replicas, shape=self.shape
            )
        return self._state

    def release(self) -> None:
        """Free the state. The next use starts from a blank one."""
        self._state = self._pools = None

    def enter(self, replica: int, keys: Mapping[int, np.ndarray], request: decode.Requests) -> None:
        """Set up samples of one request: in each of these slots, with its key."""
        for start in range(0, len(keys), SAMPLES_PER_ENTRY):
            slots = list(keys)[start : start + SAMPLES_PER_ENTRY]
            stacked = np.resize([keys[slot] for slot in slots], (SAMPLES_PER_ENTRY, 2))
            each = (
                _padded(slots * (i == replica), SAMPLES_PER_ENTRY)
                for i in range(self.devices.replicas)
            )
            self._run(programs.enter, [(own, stacked, request) for own in each])

    def start_search(self, replica: int, slots: Sequence[int], request: decode.Requests) -> None:
        self._run_search(
            programs.start_search, [(groups, request) for groups in self._one_group(replica, slots)]
        )

    def rewind(self, seen: Sequence[Mapping[int, int]]) -> None:
        self._run(programs.rewind, [self._columns(list(by_slot.items())) for by_slot in seen])

    def copy_blocks(self, copies: Sequence[Sequence[tuple[int, int]]]) -> None:
        self._run(programs.copy_blocks, [self._columns(pairs) for pairs in copies])

    def sample(
        self, slots: Sequence[Sequence[int]], tables: Tables, unread: int, steps: int
    ) -> Results:
        """`unread` counts the rows that the busiest replica needs besides its drafts."""
        count = max(map(len, slots))
        size = _bucket(count, 8, self.shape.slots)
        rows = self._rows(max(size, unread))
        full = self._rows(unread + count * (self.shape.tree_size - 1))
        while rows < full and self._costs_little_more(wider := self._rows(rows + 1), unread):
            rows = wider
        most = programs.MOST_STEPS if steps > 1 or kernels.on_cpu_path() else 1
        # A copy of the tables, because the host goes on while the device may still read them.
        operands = [
            (_padded(own, size), table.copy(), np.int32(steps))
            for own, table in zip(slots, tables, strict=True)
        ]
        return self._run(programs.sample, operands, rows=rows, most=most)

    def search(
        self, groups: Sequence[Sequence[Sequence[int]]], tables: Tables, unread: int
    ) -> Results:
        count = _bucket(max(map(len, groups)), 4, self.shape.slots)
        operands = [
            (self._groups(own, count), table) for own, table in zip(groups, tables, strict=True)
        ]
        return self._run_search(
            programs.search, operands, rows=max(self._rows(unread), operands[0][0].size)
        )

    def hypotheses(self, replica: int, slots: Sequence[int]) -> beams.Hypotheses:
        found = self._run_search(
            programs.hypotheses, [(groups,) for groups in self._one_group(replica, slots)]
        )
        return jax.tree.map(lambda leaf: leaf[0], found()[replica])

    def score(self, slots: Sequence[Sequence[int]], tables: Tables, unread: int) -> Results:
        operands = [
            (_padded(own, self.shape.slots), table)
            for own, table in zip(slots, tables, strict=True)
        ]
        return self._run(programs.score, operands, rows=self._rows(max(unread, self.shape.slots)))

    def _columns(self, pairs: Sequence[tuple[int, int]]) -> tuple[np.ndarray, ...]:
        return tuple(_padded([pair[i] for pair in pairs], self.shape.slots) for i in range(2))

    def _groups(self, groups: Sequence[Sequence[int]], count: int) -> np.ndarray:
        filled = [*groups, *[()] * (count - len(groups))]
        return np.stack([_padded(slots, self.shape.limits.num_beams) for slots in filled])

    def _one_group(self, replica: int, slots: Sequence[int]) -> list[np.ndarray]:
        return [self._groups([slots] * (i == replica), 1) for i in range(self.devices.replicas)]

    def _rows(self, wanted: int) -> int:
        """The CPU's kernels skip the padding, so there one size serves all."""
        budget = self.shape.token_budget
        return budget if kernels.on_cpu_path() else _bucket(wanted, 4, budget)

    def _costs_little_more(self, rows: int, fewer: int) -> bool:
        wide, narrow = self._seconds.take([rows, fewer], mode="clip")
        return wide <= ROOM_FOR_DRAFTS * narrow

    def _call(self, program: Program, state: Any, operands: Sequence[Any], **statics: int) -> Any:
        weights: Any = self.weights
        if program in (programs.enter, programs.rewind):  # hundreds of operands cost time to pass
            weights = replace(weights, model=None)
        with kernels.experimental(self.shape.experimental_kernels):
            return self.devices.run(program, weights, state, operands, **statics)

    def _run(self, program: Program, operands: Sequence[Any], **statics: int) -> Results:
        self._state, results = self._call(program, self.state, operands, **statics)
        return results

    def _run_search(self, program: Program, operands: Sequence[Any], **statics: int) -> Results:
        search = self.state, self._pools
        if self._pools is None:
            search, _ = self._call(programs.init_search, self.state, [()] * len(operands))
        (self._state, self._pools), results = self._call(program, search, operands, **statics)
        return results
