"""The Engine across models, batches, contexts and temperatures: each drafter against plain.

    python -m benchmarks.width --prompts FILE --plot docs/width.png

Times are end to end, prompts included. The Engines of one model live in one process and take
turns, a dispatch at a time, so that a noisy neighbour slows them alike.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Annotated

import numpy as np
import typer

from benchmarks import machine
from benchmarks.prompts import WARM_UP, select
from benchmarks.run_jax_spec import fresh_engine
from jax_spec import Engine, SamplingParams

SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
MODELS = {
    "135M": (SMOL.format("135M"), ["lookup"]),
    "360M": (SMOL.format("360M"), ["lookup"]),
    "1.7B": (SMOL.format("1.7B"), ["lookup", SMOL.format("135M")]),
    "Granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", ["lookup"]),
}


@dataclass(frozen=True)
class Cell:
    batch: int
    context: int  # 100 stands for whole prompts of up to 128 tokens
    max_tokens: int
    temperature: float

    def __str__(self) -> str:
        return f"{self.batch} x ({self.context:,} + {self.max_tokens}), T = {self.temperature:g}"


LEAST_SECONDS = 10  # of plain decoding in a cell, which gets new batches until then
CELLS = [
    Cell(1, 100, 96, 0),
    Cell(1, 100, 96, 1),
    Cell(1, 100, 96, 1.5),
    Cell(1, 1000, 96, 0),
    Cell(1, 2000, 16, 0),
    Cell(1, 8000, 64, 1),
    Cell(8, 100, 64, 0),
    Cell(8, 100, 64, 1),
    Cell(64, 100, 24, 1),
]


def prompt_maker(engine: Engine, file: Path) -> Callable[[int], list[int]]:
    """Gives a prompt for a size of context. No text comes twice before the file is used up."""

    def chat(text: str) -> list[int]:
        return engine.encode([{"role": "user", "content": text}])

    texts = select(file, 10**9, 0)
    short = [text for text in texts if len(chat(text)) <= 128]
    shorts = itertools.cycle(short[start] for i in range(7) for start in range(i, len(short), 7))
    longs = itertools.cycle([text for text in texts if text not in short] or texts)

    def prompt(size: int) -> list[int]:
        if size <= 128:
            return chat(next(shorts))
        text = ""
        while len(tokens := chat(f"{text}Summarize the above.")) < size:
            text += next(longs)[:2000] + "\n\n"
        return tokens[: size - 32] + tokens[-32:]

    return prompt


def take_turns(
    engines: list[Engine], batch: list[list[int]], params: SamplingParams
) -> tuple[int, list[float]]:
    """The tokens, and each Engine's seconds. The one that is furthest behind goes next."""
    requests = {engine: [engine.add(prompt, params) for prompt in batch] for engine in engines}
    seconds, passes = dict.fromkeys(engines, 0.0), dict.fromkeys(engines, 0)

    def outputs(engine: Engine) -> list[list[int]]:
        return [request.completions[0].token_ids for request in requests[engine]]

    while busy := [engine for engine in engines if engine.busy]:
        engine = min(busy, key=lambda engine: (sum(map(len, outputs(engine))), passes[engine]))
        start = perf_counter()
        engine.step(passes=8)  # as `generate` does
        seconds[engine] += perf_counter() - start
        passes[engine] += 1
    assert all(outputs(engine) == outputs(engines[0]) for engine in engines)
    return sum(map(len, outputs(engines[0]))), list(seconds.values())


def measure(name: str, file: Path) -> dict[str, list[float]]:
    """Plain tokens per second, then each drafter's speed as a multiple of that."""
    model, drafts = MODELS[name]
    engines = [fresh_engine(model, draft=draft) for draft in (None, *drafts)]
    for engine in engines:  # where a copy of the weights happens to lie moves its speed by 4%
        runner = engine._core.runner
        runner.weights = replace(runner.weights, model=engines[0].model)
    for engine, (n, tokens) in itertools.product(engines, [(1, 96), (2, 2), (16, 2)]):
        engine.generate([WARM_UP], SamplingParams(n=n, max_tokens=tokens, seed=0))
    columns = {
        label: []
        for label in (f"{name}, tokens/s", f"{name} lookup", f"{name} draft")[: len(engines)]
    }
    prompt = prompt_maker(engines[0], file)
    for cell in CELLS:
        params = SamplingParams(temperature=cell.temperature, max_tokens=cell.max_tokens, seed=1)
        tokens, seconds = 0, np.zeros(len(engines))
        while seconds[0] < LEAST_SECONDS:
            batch = [prompt(cell.context) for _ in range(cell.batch)]
            new_tokens, new_seconds = take_turns(engines, batch, params)
            tokens, seconds = tokens + new_tokens, seconds + new_seconds
        figures = [tokens / seconds[0], *(seconds[0] / seconds[1:])]
        typer.echo(f"{name}, {cell}: {' '.join(f'{x:.2f}' for x in figures)}", err=True)
        for column, figure in zip(columns.values(), figures, strict=True):
            column.append(figure)
    return columns


def draw(columns: dict[str, list[float]], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    ratios = {label: column for label, column in columns.items() if "tokens/s" not in label}
    for (label, column), marker in zip(ratios.items(), "osD^v", strict=False):
        axes.plot(column, list(map(str, CELLS)), marker, label=label, alpha=0.8)
    axes.axvline(1, color="grey", zorder=0)
    axes.set(
        xlabel="Speed as a multiple of plain decoding, end to end",
        ylabel="Batch x (prompt + answer)",
    )
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=90)


def main(
    prompts: Annotated[Path, typer.Option(exists=True, help="As for the race; 200 or more.")],
    models: Annotated[str, typer.Option(help="With commas between.")] = ",".join(MODELS),
    plot: Annotated[Path | None, typer.Option(help="Also draw the ratios here.")] = None,
) -> None:
    columns = {
        label: x for name in models.split(",") for label, x in measure(name, prompts).items()
    }
    print(f"{machine.cpu_name()}, {machine.threads()} threads\n")
    print("| Batch x (prompt + answer)", *columns, sep=" | ", end=" |\n")
    print("|---" * (1 + len(columns)) + "|")
    for cell, *figures in zip(CELLS, *columns.values(), strict=True):
        print(
            f"| {cell}", *(f"{x:.{0 if x >= 10 else 2}f}" for x in figures), sep=" | ", end=" |\n"
        )
    if plot:
        draw(columns, plot)


if __name__ == "__main__":
    typer.run(main)
