"""Race jax_spec against llama.cpp and transformers: greedy, one request at a time, 16-bit weights.

    python -m benchmarks.race --model HuggingFaceTB/SmolLM2-1.7B-Instruct

The systems run in heats of a few processes, so peak memory is a process's own, loading included.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import rich
import typer

from benchmarks import heats
from benchmarks.checkpoint import Checkpoint
from benchmarks.heats import Entrant, isolated
from benchmarks.machine import Limits
from benchmarks.report import Report

PROMPTS = Path(__file__).with_name("prompts.jsonl")


@functools.cache
def _gguf(model: str, dtype: str) -> Path:
    return isolated("gguf_export:export", Checkpoint.fetch(model).folder, dtype)


def _llama_cpp(
    model: str, dtype: str, for_decode: bool = False, length: int = 0, draft: str | None = None
) -> Entrant:
    args = _gguf(model, dtype), for_decode, length, draft and _gguf(draft, "q8")
    huge_pages = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} if for_decode else {}
    return Entrant(f"{dtype} {for_decode}", "run_llama_cpp:load", args, huge_pages)


def _systems(model: str, draft: str | None) -> dict[str, Callable[[], Entrant]]:
    """Those that are compared with each other stand together, so that they share a heat."""

    def ours(*args: object) -> Callable[[], Entrant]:
        return lambda: Entrant(repr(args), "run_jax_spec:load", args)

    def theirs(*args: object) -> Callable[[], Entrant]:
        return functools.partial(_llama_cpp, model, *args)

    chains = (2, 3, 4, 5, 8, 12) if draft else ()
    return {
        "plain": ours(None),
        "lookup": ours("lookup"),
        **({"draft": ours(draft)} if draft else {}),
        **{f"llama.cpp-draft-{n}": theirs("bf16", True, n, draft) for n in chains},
        **{f"llama.cpp-ngram-{n}": theirs("bf16", True, n) for n in (3, 7)},
        "llama.cpp-bf16-decode": theirs("bf16", True),
        "llama.cpp-bf16": theirs("bf16"),
        "llama.cpp-f16": theirs("f16"),
        "transformers": lambda: Entrant("transformers", "run_transformers:load"),
        "lookup-64": ours("lookup", 64),
        "recycling-64": ours("recycling", 64),
        "prompt-lookup": ours("prompt-lookup", 11),
    }


def race(
    model: Annotated[str, typer.Option(help="A hub name or a folder.")],
    prompts: Annotated[
        Path,
        typer.Option(exists=True, dir_okay=False, help="JSONL with `turns` or `prompt` per line."),
    ] = PROMPTS,
    per_category: Annotated[int, typer.Option(min=1, help="Prompts from each category.")] = 1,
    skip: Annotated[int, typer.Option(min=0, help="Prompts to pass over in each category.")] = 0,
    max_tokens: Annotated[int, typer.Option(min=2, help="Tokens to generate, at most.")] = 96,
    draft: Annotated[str | None, typer.Option(help="A small model to draft with.")] = None,
    systems: Annotated[str, typer.Option(help="Names, with commas between. By default, all.")] = "",
    together: Annotated[int, typer.Option(min=1, help="Copies of the model in memory.")] = 5,
    json: Annotated[Path | None, typer.Option(help="Also write every timing here.")] = None,
) -> None:
    """Race jax_spec against llama.cpp and transformers."""
    known = _systems(model, draft)
    names = systems.split(",") if systems else list(known)
    if not set(names) <= set(known):
        raise typer.BadParameter(f"choose from {', '.join(known)}", param_hint="--systems")
    checkpoint = Checkpoint.fetch(model)
    workload = isolated(
        "prompts:workload", checkpoint.folder, prompts, per_category, skip, max_tokens
    )
    entrants, results, probes = {name: known[name]() for name in names}, {}, []

    def probe() -> None:  # The limits move too, so they take their turn beside plain decoding.
        probes.append(isolated("run_jax_spec:limits"))

    processes = list(dict.fromkeys(entrant.process for entrant in entrants.values()))
    for first in range(0, len(processes), together):
        heat = {n: x for n, x in entrants.items() if x.process in processes[first:][:together]}
        typer.echo(f"Running {', '.join(heat)}", err=True)  # A spinner would take time from them.
        results |= heats.run(heat, workload, probe if "plain" in heat else lambda: None)
    report = Report(model, checkpoint, workload, results, Limits.mean(probes) if probes else None)
    rich.print(report)
    if json:
        json.write_text(report.to_json() + "\n")


if __name__ == "__main__":
    typer.run(race)
