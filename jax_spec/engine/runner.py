"""Owns the state on the device, and runs the Engine's programs on it in a few fixed shapes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jax_spec import decode, kernels, speculate, verify
from jax_spec.decode import beams
from jax_spec.engine import programs


@dataclass(frozen=True, kw_only=True)
class Shape:
    """All that is static in the state."""

    slots: int
    limits: decode.Limits
    tree_size: int
    rule: verify.Rule
    blocks: int
    token_budget: int


@functools.partial(jax.jit, static_argnums=0)
def _init(
    shape: Shape, weights: programs.Weights, processor: decode.Processor | None
) -> speculate.State:
    text = decode.init(shape.slots, shape.limits, processor)
    return speculate.init(
        weights.model,
        weights.drafter,
        text,
        tree_size=shape.tree_size,
        rule=shape.rule,
        blocks=shape.blocks,
    )


@functools.cache
def _compiled(program: Callable[..., Any], **statics: int) -> Callable[..., Any]:
    return jax.jit(
        functools.update_wrapper(functools.partial(program, **statics), program), donate_argnums=1
    )


def _bucket(size: int, base: int, largest: int) -> int:
    return min(next(base**power for power in range(32) if base**power >= size), largest)


def _padded(values: Sequence[int], size: int) -> np.ndarray:
    return np.array([*values, *[-1] * (size - len(values))], np.int32)


class Runner:
    def __init__(
        self, shape: Shape, weights: programs.Weights, processor: decode.Processor | None
    ) -> None:
        self.shape, self.weights, self.processor = shape, weights, processor
        self._state: speculate.State | None = None
        self._pools: beams.Beams | None = None

    @property
    def state(self) -> speculate.State:
        if self._state is None:
            self._state = _init(self.shape, self.weights, self.processor)
        return self._state

    def release(self) -> None:
        """Free the state. The next use starts from a blank one."""
        self._state = self._pools = None

    def enter(self, slots: Sequence[int], requests: decode.Requests, search: bool) -> None:
        if search:
            self._run_search(programs.start_search, self._groups([slots], 1), requests)
        else:
            self._run(programs.enter, np.int32(slots), requests)

    def rewind(self, slots: Sequence[int], seen: Sequence[int]) -> None:
        self._run(
            programs.rewind, _padded(slots, self.shape.slots), _padded(seen, self.shape.slots)
        )

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        self._run(
            programs.copy_blocks,
            *(_padded(blocks, self.shape.slots) for blocks in zip(*copies, strict=True)),
        )

    def sample(
        self, slots: Sequence[int], tables: np.ndarray, unread: int, steps: int
    ) -> programs.Report:
        """`unread` counts the rows that the slots need besides their drafts."""
        rows = self._rows(unread + len(slots) * (self.shape.tree_size - 1), len(slots))
        most = programs.MOST_STEPS if steps > 1 or kernels.on_cpu_path() else 1
        return self._run(
            programs.sample, self._slots(slots), tables, np.int32(steps), rows=rows, most=most
        )

    def search(
        self, groups: Sequence[Sequence[int]], tables: np.ndarray, unread: int
    ) -> tuple[beams.Moves, np.ndarray]:
        padded = self._groups(groups, _bucket(len(groups), 4, self.shape.slots))
        return self._run_search(
            programs.search, padded, tables, rows=max(self._rows(unread, 1), padded.size)
        )

    def hypotheses(self, slots: Sequence[int]) -> beams.Hypotheses:
        return jax.tree.map(
            lambda leaf: leaf[0], self._run_search(programs.hypotheses, self._groups([slots], 1))
        )

    def score(
        self, slots: Sequence[int], tables: np.ndarray, unread: int
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._run(
            programs.score,
            _padded(slots, self.shape.slots),
            tables,
            rows=self._rows(unread, self.shape.slots),
        )

    def _slots(self, slots: Sequence[int]) -> np.ndarray:
        return _padded(slots, _bucket(len(slots), 8, self.shape.slots))

    def _groups(self, groups: Sequence[Sequence[int]], count: int) -> np.ndarray:
        return np.stack(
            [
                _padded(slots, self.shape.limits.num_beams)
                for slots in [*groups, *[[]] * (count - len(groups))]
            ]
        )

    def _rows(self, wanted: int, sequences: int) -> int:
        if kernels.on_cpu_path():  # its kernels skip the padding, so one size serves all
            return self.shape.token_budget
        return _bucket(
            max(wanted, _bucket(sequences, 8, self.shape.slots)), 4, self.shape.token_budget
        )

    def _run(self, program: Callable[..., Any], *operands: Any, **statics: int) -> Any:
        self._state, result = _compiled(program, **statics)(self.weights, self.state, *operands)
        return jax.device_get(result)

    def _run_search(self, program: Callable[..., Any], *operands: Any, **statics: int) -> Any:
        search = self.state, self._pools or beams.init(self.state.decode)
        (self._state, self._pools), result = _compiled(program, **statics)(
            self.weights, search, *operands
        )
        return jax.device_get(result)
