"""Rollouts: many prompts with several samples each, against batched llama.cpp and transformers.

    python -m benchmarks.rollouts --model HuggingFaceTB/SmolLM2-135M-Instruct --prompts FILE

Every system samples at temperature 1 from 16-bit weights, stops at an end id, and is timed from
its first prompt to its last token, after a warm-up on other text.
"""

from pathlib import Path
from typing import Annotated

import rich
import typer
from rich import box
from rich.table import Table

from benchmarks import machine
from benchmarks.checkpoint import Checkpoint
from benchmarks.heats import isolated
from benchmarks.race import PROMPTS

SYSTEMS = {
    "lookup": ("jax_spec", "lookup"),
    "plain": ("jax_spec", None),
    "llama.cpp": ("llama_cpp", {"flash": False}),
    "llama.cpp-flash": ("llama_cpp", {"flash": True}),
    "llama.cpp-unified": ("llama_cpp", {"flash": True, "unified": True}),
    "transformers-64": ("transformers", 64),
    "transformers-256": ("transformers", 256),
    "transformers-continuous": ("transformers", None),
}


def main(
    model: Annotated[str, typer.Option(help="A hub name or a folder.")],
    prompts: Annotated[Path, typer.Option(exists=True, help="As for the race.")] = PROMPTS,
    count: Annotated[int, typer.Option(min=1, help="Prompts: the first of up to 128 tokens.")] = 64,
    samples: Annotated[int, typer.Option(min=1, max=64)] = 8,
    max_tokens: Annotated[int, typer.Option(min=2)] = 64,
    systems: Annotated[str, typer.Option(help="Names, with commas between.")] = ",".join(SYSTEMS),
) -> None:
    folder = Checkpoint.fetch(model).folder
    workload = isolated("prompts:short_workload", folder, prompts, count, max_tokens)
    title = f"{len(workload.prompts)} prompts, {samples} samples each; "
    title += f"{machine.cpu_name()}, {machine.threads()} threads"
    table = Table(
        "system", "tokens", "tokens/s", "first system / this", "host", title=title, box=box.SIMPLE
    )
    first = None
    for name in systems.split(","):
        function, setting = SYSTEMS[name]
        files = [isolated("gguf_export:export", folder, "bf16")] * (function == "llama_cpp")
        tokens, seconds, host = isolated(
            f"rollout_systems:with_{function}", workload, samples, setting, *files
        )
        first = first or tokens / seconds
        rates = (
            f"{tokens / seconds:.0f}",
            f"{first * seconds / tokens:.2f}",
            f"{host:.1%}" if host else "",
        )
        table.add_row(name, str(tokens), *rates)
        typer.echo(f"{name}: {rates[0]} tokens/s", err=True)
    rich.print(table)


if __name__ == "__main__":
    typer.run(main)
