"""Race jax_spec against llama.cpp and transformers: greedy, one request at a time, 16-bit weights.

    python -m benchmarks.race --model HuggingFaceTB/SmolLM2-1.7B-Instruct

Each system runs alone in a fresh process, so its peak memory is its own, loading included. Those
processes import this module, which therefore imports none of the systems.
"""

import multiprocessing
import os
import pkgutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import rich
import typer

from benchmarks.checkpoint import Checkpoint
from benchmarks.report import Report
from benchmarks.timing import Result, Workload

PROMPTS = Path(__file__).with_name("prompts.jsonl")


def isolated(function: str, *args: Any) -> Any:
    """Call this package's `module:function` in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_call, function, *args).result()


def _call(function: str, *args: Any) -> Any:
    return pkgutil.resolve_name(f"benchmarks.{function}")(*args)


def _llama_cpp(
    workload: Workload,
    dtype: str,
    for_decode: bool = False,
    length: int = 0,
    draft: str | None = None,
) -> Result:
    file = isolated("gguf_export:export", workload.folder, dtype)
    draft_file = draft and isolated("gguf_export:export", Checkpoint.fetch(draft).folder, "q8")
    huge_pages = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # Read only as a process starts.
    with patch.dict(os.environ, huge_pages if for_decode else {}):
        return isolated("run_llama_cpp:run", workload, file, for_decode, length, draft_file)


def _systems(draft: str | None) -> dict[str, Callable[[Workload], Result]]:
    ours: dict[str, tuple[Any, ...]] = {"plain": (None,), "lookup": ("lookup",)}
    ours |= {"draft": (draft,)} if draft else {}
    ours |= {f"{name}-64": (name, 64) for name in ("lookup", "recycling")}
    ours |= {"prompt-lookup": ("prompt-lookup", 11)}
    theirs: dict[str, tuple[Any, ...]] = {
        "f16": ("f16",),
        "bf16": ("bf16",),
        "bf16-decode": ("bf16", True),
    }
    theirs |= {f"ngram-{length}": ("bf16", True, length) for length in (3, 7)}
    theirs |= {
        f"draft-{length}": ("bf16", True, length, draft) for length in (2, 3, 4, 5, 8) if draft
    }
    return (
        {name: lambda work, x=x: isolated("run_jax_spec:run", work, *x) for name, x in ours.items()}
        | {
            f"llama.cpp-{name}": lambda work, x=x: _llama_cpp(work, *x)
            for name, x in theirs.items()
        }
        | {"transformers": lambda work: isolated("run_transformers:run", work)}
    )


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
    json: Annotated[Path | None, typer.Option(help="Also write every timing here.")] = None,
) -> None:
    """Race jax_spec against llama.cpp and transformers."""
    known = _systems(draft)
    names = systems.split(",") if systems else list(known)
    if not set(names) <= set(known):
        raise typer.BadParameter(f"choose from {', '.join(known)}", param_hint="--systems")
    checkpoint = Checkpoint.fetch(model)
    workload = isolated(
        "prompts:workload", checkpoint.folder, prompts, per_category, skip, max_tokens
    )
    limits = isolated("run_jax_spec:limits") if "plain" in names else None
    results = {}
    for name in names:
        typer.echo(f"Running {name}", err=True)  # No spinner: it would take time from the race.
        results[name] = known[name](workload)
        if limits and name == "plain":  # Neighbours move the limits, so probe on either side.
            limits = limits.mean_with(isolated("run_jax_spec:limits"))
    report = Report(model, checkpoint, workload, results, limits)
    rich.print(report)
    if json:
        json.write_text(report.to_json() + "\n")


if __name__ == "__main__":
    typer.run(race)
