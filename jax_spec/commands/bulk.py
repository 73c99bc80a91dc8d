"""`jax-spec generate` for a file of prompts: results in order, in a file that a rerun resumes.

Each output line is its input line plus the result, and a `run` fingerprint of that input line, the
model and the flags. So the output alone tells how far a run got, and whether it is this run's.
"""

import collections
import fcntl
import hashlib
import itertools
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from jax_spec.commands import prompt_file
from jax_spec.commands.common import Job, progress_bar, stderr
from jax_spec.commands.prompt_file import Line
from jax_spec.decode import SamplingParams
from jax_spec.engine import Completion, Engine, Request
from jax_spec.engine.programs import MOST_STEPS
from jax_spec.models import checkpoint

MOST_UNFINISHED = 128  # completions in the Engine: enough to keep its slots full
MOST_UNWRITTEN = 512  # lines that may wait behind a slow one
RESULT_KEYS = (
    "run",
    "sample",
    "text",
    "token_ids",
    "token_logprobs",
    "top_logprobs",
    "finish_reason",
    "error",
)


@dataclass(frozen=True)
class Task:
    line: Line
    tokens: list[int]
    params: SamplingParams
    fingerprint: str

    def opening(self, sample: int) -> bytes:
        """How the output line of one completion begins."""
        return json.dumps({"run": self.fingerprint, "sample": sample}).encode()[:-1] + b","

    def output(self, sample: int, out: Completion) -> bytes:
        result = {
            "text": out.text,
            "token_ids": out.token_ids,
            "token_logprobs": out.logprobs,
            "finish_reason": out.finish_reason,
        }
        extras = {"top_logprobs": out.top_logprobs, "error": out.error}
        record: dict[str, Any] = {
            "run": self.fingerprint,
            "sample": sample,
            **self.line.record,
            **result,
        }
        record |= {key: value for key, value in extras.items() if value}
        return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _tasks(job: Job, engine: Engine, path: Path, skip: int = 0) -> Iterator[Task]:
    options = {name: job.options.get(name) for name in ("draft", "tree_size", "verify")}
    changes_tokens = [
        checkpoint.fingerprint(job.model),
        [job.raw, job.settings, engine.generation_config, engine.config.dtype, engine.max_len],
        engine.options.rule.reweigh and options,
    ]
    for index, line in itertools.islice(enumerate(prompt_file.read(path)), skip, None):
        with prompt_file.naming(path, line.number):
            if taken := [key for key in RESULT_KEYS if key in line.record]:
                raise ValueError(
                    f"the key `{taken[0]}` would be overwritten by the result: rename it"
                )
            tokens = engine.encode(job.prompt(engine, line.prompt))
            params = job.params(engine, line.settings)
            # Equal prompts must not repeat each other.
            if "seed" in job.settings and "seed" not in line.settings:
                params = replace(params, seed=(job.settings["seed"] + (index << 32)) % 2**64)
            engine.check(tokens, params)
        identity = json.dumps([changes_tokens, line.record], sort_keys=True).encode()
        yield Task(line, tokens, params, hashlib.blake2b(identity, digest_size=6).hexdigest())


def _survey(
    tasks: Iterator[Task], file: BinaryIO, output: Path, failures: list[str]
) -> tuple[int, int]:
    """How many whole tasks the file holds, and how many samples of the next.

    A last line that a kill has cut short is removed. Earlier errors are added to `failures`.
    """
    unrelated = ValueError(
        f"{output} holds something other than results of this command: choose another --output"
    )
    done = 0
    for task in tasks:
        for sample in range(task.params.n):
            start, text, opening = file.tell(), file.readline(), task.opening(sample)
            if not (text.startswith(opening) or opening.startswith(text)):
                raise unrelated
            if not text.endswith(b"\n"):
                file.truncate(start)
                return done, sample
            if error := json.loads(text).get("error"):
                failures.append(f"line {task.line.number}: {error}")
        done += 1
    if file.read(1):
        raise unrelated
    return done, 0


def _finished(engine: Engine, tasks: Iterator[Task]) -> Iterator[tuple[Task, Request]]:
    """In order, with a bounded number in flight."""
    queue: collections.deque[tuple[Task, Request]] = collections.deque()
    unfinished = 0
    while True:
        while (
            unfinished < MOST_UNFINISHED
            and len(queue) < MOST_UNWRITTEN
            and (task := next(tasks, None))
        ):
            queue.append((task, engine.add(task.tokens, task.params)))
            unfinished += task.params.n
        if not queue:
            return
        unfinished -= sum(request.params.n for request in engine.step(MOST_STEPS))
        while queue and queue[0][1].done:
            yield queue.popleft()


def run(job: Job, prompts: Path, output: Path) -> None:
    for _ in prompt_file.read(prompts):  # a malformed line is refused before the download
        pass
    engine = job.load()
    total = sum(1 for _ in _tasks(job, engine, prompts))  # and any other bad line before any work
    with output.open("a+b") as file, progress_bar() as bar:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is writing to {output}") from None
        file.seek(0)
        failures: list[str] = []
        done, written = _survey(_tasks(job, engine, prompts), file, output, failures)
        progress = bar.add_task("Generating", total=total, completed=done, note="")
        start, tokens, steps = time.perf_counter(), 0, 0
        for task, request in _finished(engine, _tasks(job, engine, prompts, done)):
            samples = list(enumerate(request.completions))[written:]
            file.write(b"".join(task.output(sample, out) for sample, out in samples))
            file.flush()
            written = 0
            tokens += sum(len(out.token_ids) for out in request.completions)
            steps += sum(out.steps for out in request.completions)
            failures += [
                f"line {task.line.number}: {out.error}" for out in request.completions if out.error
            ]
            rate = tokens / (time.perf_counter() - start)
            note = f"{rate:.1f} tokens/s, {tokens / max(steps, 1):.2f} tokens per step"
            bar.update(progress, advance=1, note=note)
    stderr.print(
        f"{total - done} prompts answered, and {done} were already in {output}", style="dim"
    )
    if failures:
        raise RuntimeError(
            f"{len(failures)} completions failed, and have an `error` in the output; {failures[0]}"
        )
