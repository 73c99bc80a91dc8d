"""`jax-spec bench`: what each drafter gains on this machine, for these prompts."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jax_spec.commands import prompt_file
from jax_spec.commands.common import Job, stderr
from jax_spec.decode import SamplingParams
from jax_spec.engine import Engine
from jax_spec.engine.prompts import Prompt

WARM_UP = "Describe a lighthouse on a stormy night."
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists, with a docstring.",
    "A train covers 180 km in 2.5 hours. How far does it get in 4 hours? Explain each step.",
    "Fix the spelling: Teh commitee met on Wensday to reveiw the buget for the new libary.",
]


@dataclass
class Tally:
    prompt_tokens: int = 0
    prefill_seconds: float = 0
    tokens: int = 0  # after the first of each answer, as are the steps and the seconds
    steps: int = 0
    seconds: float = 0
    answers: list[list[int]] = field(default_factory=list)

    def add(self, engine: Engine, prompt: list[int], params: SamplingParams) -> None:
        start, pieces = time.perf_counter(), engine.stream(prompt, params)
        first, prefilled = next(pieces), time.perf_counter()
        later = list(pieces)
        self.seconds += time.perf_counter() - prefilled
        self.prefill_seconds += prefilled - start
        self.prompt_tokens += len(prompt)
        self.tokens += sum(len(piece.token_ids) for piece in later)
        self.steps += [first, *later][-1].steps - first.steps
        self.answers.append([token for piece in (first, *later) for token in piece.token_ids])


def run(job: Job, drafts: Sequence[str], path: Path | None, count: int, lookup: bool) -> None:
    prompts: list[Prompt] = (
        [line.prompt for line in itertools.islice(prompt_file.read(path), count)]
        if path
        else [*PROMPTS]
    )
    table = Table(
        "drafter",
        "prefill tokens/s",
        "decode tokens/s",
        "times plain",
        "tokens per step",
        "same tokens",
        box=box.SIMPLE,
    )
    plain, models = None, [draft for draft in drafts if draft not in ("lookup", "none")]
    for draft in [None, *["lookup"] * (lookup or "lookup" in drafts), *models]:
        options = {
            "draft": draft,
            "draft_options": {"lookup": lookup} if draft in models else {},
            "prefix_caching": False,
        }
        engine, tally = replace(job, options=job.options | options).load(), Tally()
        params = job.params(engine, {"seed": 0})
        stderr.print(f"Timing {draft or 'plain decoding'}", style="dim")
        Tally().add(engine, engine.encode(job.prompt(engine, WARM_UP)), params)
        for prompt in prompts:
            tally.add(engine, engine.encode(job.prompt(engine, prompt)), params)
        del engine  # before the next one loads
        if not tally.steps:
            raise ValueError("no answer was longer than one token, so there is nothing to time")
        plain, rate = plain or tally, tally.tokens / tally.seconds
        figures = (
            tally.prompt_tokens / tally.prefill_seconds,
            rate,
            rate * plain.seconds / plain.tokens,
            tally.tokens / tally.steps,
        )
        table.add_row(
            Text(draft or "none"),
            *(f"{x:.2f}" for x in figures),
            "yes" if tally.answers == plain.answers else "no",
        )
    Console().print(table)
