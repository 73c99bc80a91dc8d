"""The expert planner against the greedy rule: balance, moves and time.

python -m benchmarks.balance [--loads counts.npy] [--plot ranks.png]
"""

import argparse
import heapq
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from jax_spec.balance import Meta, Placement, balancedness, moves, plan, rank_load

Traffic = Float[np.ndarray, "periods layers experts"]
Layout = tuple[int, int]  # ranks, slots per rank

LAYERS, EXPERTS, PERIODS = 58, 256, 6
LAYOUTS = [(8, 32), (8, 36), (32, 8), (32, 9), (64, 5), (72, 4), (144, 2), (144, 4)]
DRIFT = 0.1  # the deviation of each expert's log load from one period to the next


def greedy_layer(load: list[float], ranks: int, width: int) -> list[list[int]]:
    """TensorRT-LLM's rule: replicate the hottest, then put the heaviest on the lightest rank."""
    count = [1] * len(load)
    hottest = sorted((-weight, -expert) for expert, weight in enumerate(load))
    for _ in range(ranks * width - len(load)):
        expert = -hottest[0][1]
        count[expert] += 1
        heapq.heapreplace(hottest, (-load[expert] / count[expert], -expert))
    table: list[list[int]] = [[] for _ in range(ranks)]
    lightest = [(0.0, rank) for rank in range(ranks)]
    for expert in sorted(range(len(load)), key=lambda e: -load[e] / count[e]):
        for _ in range(count[expert]):
            total, rank = heapq.heappop(lightest)
            table[rank].append(expert)
            if len(table[rank]) < width:
                heapq.heappush(lightest, (total + load[expert] / count[expert], rank))
    return table


def greedy(load: Float[np.ndarray, "layers experts"], layout: Layout) -> Placement:
    return Placement.of([greedy_layer(row, *layout) for row in load.tolist()], load.shape[1])


def ours(load: np.ndarray, layout: Layout, current: Placement | None = None) -> Placement:
    return plan(load, ranks=layout[0], slots_per_rank=layout[1], current=current)


def unbalanced(experts: int, layout: Layout) -> Placement:
    return Placement.initial(Meta(experts, 1, *layout))


def excess(placement: Placement, load: np.ndarray) -> Float[np.ndarray, " layers"]:
    return 1 / balancedness(placement, load).per_layer - 1


def least_excess(load: np.ndarray, greedy: Placement) -> Float[np.ndarray, " layers"]:
    """A bound for any planner: no counts make the heaviest replica lighter than the greedy ones."""
    ranks, width = greedy.slot_expert.shape[1:]
    top = (load / greedy.replica_count).max(1)
    if ranks * width == load.shape[1]:  # without replicas, its neighbours are whole experts
        top += np.sort(load)[:, : width - 1].sum(1)
    return np.maximum(top / load.sum(1) * ranks - 1, 0)


def arrivals(old: Placement, new: Placement) -> int:
    """Experts that reach a rank which lacked them: the greedy rule's reordering comes free."""
    return int((new.slot_expert[..., None] != old.slot_expert[..., None, :]).all(-1).sum())


def fresh_row(loads: Traffic, layout: Layout) -> Iterator[str]:
    """Plan the first period from nothing."""
    load, start = loads[0], time.process_time()
    placement = ours(load, layout)
    seconds = time.process_time() - start
    rival = greedy(load, layout)
    mine, theirs = excess(placement, load), excess(rival, load)
    yield from (f"{share.mean():.3%}" for share in (theirs, mine, least_excess(load, rival)))
    yield f"{mine.sum() / theirs.sum():.2f}" if theirs.any() else "-"
    yield from (str((mine > theirs + 1e-9).sum()), f"{1e3 * seconds:.0f}")


def drift_row(loads: Traffic, layout: Layout) -> Iterator[str]:
    """Replan after each period, and judge each plan on the period that follows it."""
    mine, start = [ours(loads[0], layout)], time.process_time()
    for load in loads[1:-1]:
        mine.append(ours(load, layout, mine[-1]))
    seconds = (time.process_time() - start) / (len(mine) - 1)
    theirs = [greedy(load, layout) for load in loads[:-1]]
    slots = (len(mine) - 1) * mine[0].slot_expert.size
    yield f"{sum(map(arrivals, theirs, theirs[1:])) / slots:.1%}"
    yield f"{np.sum(list(map(moves, mine, mine[1:]))) / slots:.1%}"
    for plans in [unbalanced(loads.shape[-1], layout)] * len(mine), theirs, mine:
        scores = [balancedness(*pair).combined for pair in zip(plans, loads[1:], strict=True)]
        yield f"{np.mean(scores):.3f}"
    yield f"{1e3 * seconds:.0f}"


def report(name: str, loads: Traffic, layouts: list[Layout]) -> Iterator[Table]:
    fresh = ["greedy excess", "our excess", "bound", "ratio", "layers worse", "CPU ms"]
    drift = ["greedy moves", "our moves", "next: none", "next: greedy", "next: ours", "CPU ms"]
    for what, columns, row in ("one plan", fresh, fresh_row), ("replanning", drift, drift_row):
        title = f"{name}, {loads.shape[1]} layers of {loads.shape[2]} experts: {what}"
        table = Table("ranks x slots", *columns, title=title, box=box.MARKDOWN)
        for layout in layouts:
            table.add_row("{} x {}".format(*layout), *row(loads, layout))
        yield table


def plot(path: Path, loads: Traffic, layout: Layout) -> None:
    """The worst layer's load per rank, on the period after the one that was planned for."""
    from matplotlib.figure import Figure

    before = rank_load(unbalanced(loads.shape[-1], layout), loads[1])
    after = rank_load(ours(loads[0], layout), loads[1])
    layer = (before.max(1) / before.mean(1)).argmax()
    figure = Figure(figsize=(9, 3), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, name, load in zip(panels, ("before", "after"), (before, after), strict=True):
        share = load[layer] / load[layer].mean()
        panel.bar(range(layout[0]), share)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set(title=f"Layer {layer} {name}: balancedness {1 / share.max():.2f}", xlabel="rank")
    panels[0].set_ylabel("load / mean")
    figure.savefig(path, dpi=150)


def periods(counts: Int[np.ndarray, "steps layers experts"]) -> Traffic:
    return np.array([part.sum(0) for part in np.array_split(counts, PERIODS)], np.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--loads", type=Path, help="recorded counts [steps, layers, experts]")
    parser.add_argument("--plot", type=Path, help="draw the load per rank (needs matplotlib)")
    options = parser.parse_args()

    steps = np.random.default_rng(0).normal(size=(PERIODS, LAYERS, EXPERTS))
    steps[1:] *= DRIFT
    suites = [("Log-normal", np.exp(steps.cumsum(0)), LAYOUTS)]
    if options.loads:
        counts = np.load(options.loads)
        if counts.ndim != 3 or len(counts) < PERIODS:
            parser.error(f"--loads needs [steps >= {PERIODS}, layers, experts], not {counts.shape}")
        experts = counts.shape[-1]
        layouts = [(r, -(-experts // r) + spare) for r in (2, 4, 8, 16) for spare in (0, 1)]
        suites.append(("Recorded", periods(counts), layouts))

    console = Console(width=110)
    console.print(f"{machine.cpu_name()}, {machine.threads()} threads")
    for suite in suites:
        console.print(*report(*suite))
    if options.plot:
        _, loads, layouts = suites[-1]
        plot(options.plot, loads, layouts[5])


if __name__ == "__main__":
    main()
