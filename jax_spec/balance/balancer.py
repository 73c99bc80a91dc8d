"""Replanning while a model runs. Only the count of steps decides when a layer changes."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from jax_spec.balance.metrics import moves
from jax_spec.balance.placement import Meta, Placement
from jax_spec.balance.planner import MIN_GAIN, check_gain, plan
from jax_spec.balance.signal import Signal

Updates = list[tuple[int, Placement]]


@dataclass(frozen=True)
class Schedule:
    """Rounds in which every layer is replanned once. All but the first field count steps."""

    layers_per_step: int = 2  # 0 disables balancing
    warm_up: int = 32  # before the first round
    rest: int = 100  # between rounds
    delay: int = 4  # from reading a layer's load to handing over its plan

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not isinstance(value, int) or value < 0:
                raise ValueError(f"{name} must be an integer of at least 0, not {value!r}")

    def due(self, turn: int, layers: int) -> range:
        """The layers to plan, `turn` unpaused steps after the warm-up."""
        if not self.layers_per_step:
            return range(0)
        stride = -(-layers // self.layers_per_step)
        first = turn % (stride + self.rest)
        return range(first, layers if first < stride else 0, stride)


class Balancer:
    """Plans on a thread of its own. Processes that give it the same loads get the same updates."""

    def __init__(
        self,
        meta: Meta,
        placements: Iterable[Placement],
        schedule: Schedule | None = None,
        *,
        min_gain: float = MIN_GAIN,
    ) -> None:
        self.meta, self.schedule, self.min_gain = meta, schedule or Schedule(), min_gain
        self.placements = list(placements)  # as handed over so far
        self.signal = Signal.init(disabled=not self.schedule.layers_per_step)
        check_gain(min_gain)
        if not self.placements:
            raise ValueError("a balancer needs the placement of at least one layer")
        for placement in self.placements:
            placement.check(meta)
        self._planned = list(self.placements)  # the thread's own, up to `delay` ahead
        self._pending: deque[tuple[int, Future[Updates]]] = deque()
        self._thread = ThreadPoolExecutor(1, "jax-spec-planner")
        self._turn = 0

    def step(self, load: ArrayLike, *, pause: bool = False) -> Updates:
        """Call after each step with the `load[layers, experts]` so far, such as `Statistics.load`.

        Returns the layers that change now: move their weights and replace their tables before the
        next step. It waits for a plan that is late. A paused step leaves the schedule where it is.
        """
        if np.shape(load) != (shape := (len(self.placements), self.meta.experts)):
            raise ValueError(f"load must have the shape {shape}, not {np.shape(load)}")
        self.signal = self.signal.to_host()
        if pause or self.signal.disabled or self.signal.step <= self.schedule.warm_up:
            return []
        turn, self._turn = self._turn, self._turn + 1
        if layers := list(self.schedule.due(turn, len(self.placements))):
            # Copy now: the next step may overwrite or donate the buffer.
            future = self._thread.submit(self._plan, layers, np.asarray(load)[layers])
            self._pending.append((turn + self.schedule.delay, future))
        if not self._pending or self._pending[0][0] > turn:
            return []
        updates = self._pending.popleft()[1].result()
        for layer, placement in updates:
            self.placements[layer] = placement
        return updates

    def close(self) -> None:
        """End the thread and drop its plans. From now on the placements stay."""
        self.signal = replace(self.signal, disabled=np.True_)
        self._thread.shutdown(cancel_futures=True)

    def _plan(self, layers: list[int], load: np.ndarray) -> Updates:
        meta, old = self.meta, Placement.stack(self._planned[layer] for layer in layers)
        new = plan(
            load,
            ranks=meta.ranks,
            slots_per_rank=meta.slots_per_rank,
            nodes=meta.nodes,
            groups=meta.groups,
            current=old,
            min_gain=self.min_gain,
        )
        updates = [(layers[i], new[i]) for i in np.flatnonzero(moves(old, new))]
        for layer, placement in updates:
            self._planned[layer] = placement
        return updates
