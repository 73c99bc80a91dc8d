"""`jax-spec train-head`."""

import importlib.util
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from jax_spec.commands import prompt_file
from jax_spec.commands.common import Job, progress_bar, stderr


def run(flags: Mapping[str, Any], path: Path, output: Path) -> None:
    if not importlib.util.find_spec("optax"):
        raise RuntimeError("training needs optax: install jax-spec with its `train` extra")
    from jax_spec import training

    recipe = training.Recipe(
        **{
            field.name: flags[field.name]
            for field in fields(training.Recipe)
            if field.name in flags
        }
    )
    job = Job(flags["model"], flags["raw"], {"draft": None, "dtype": flags.get("dtype")}, {})
    lines = list(prompt_file.read(path))
    engine, prompts = job.load(), []
    for line in lines:
        with prompt_file.naming(path, line.number):
            prompts.append(job.prompt(engine, line.prompt))
            engine.check(prompts[-1])
    with progress_bar() as bar:
        tasks = {}
        for now in training.train(engine, prompts, output, recipe, job.model):
            if now.stage not in tasks:
                tasks[now.stage] = bar.add_task(
                    now.stage.capitalize(), total=now.total, completed=now.done, note=""
                )
            rates = " ".join(f"{rate:.0%}" for rate in now.acceptance)
            bar.update(
                tasks[now.stage],
                completed=now.done,
                note=f"loss {now.loss:.2f}, accepted {rates}" if rates else "",
            )
    stderr.print(f"Saved. Use it with --draft {output}")
