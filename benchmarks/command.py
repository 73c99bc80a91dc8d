"""The command as a user meets it: how soon it answers, and what it adds to the Engine's time.

    python -m benchmarks.command --model HuggingFaceTB/SmolLM2-135M-Instruct --prompts FILE

The model is downloaded beforehand. The cache of compiled steps and of costs starts empty.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Annotated

import typer
from huggingface_hub import constants

from benchmarks import machine
from benchmarks.checkpoint import Checkpoint
from benchmarks.prompts import select
from benchmarks.race import PROMPTS
from jax_spec import Engine, SamplingParams


def main(
    model: Annotated[str, typer.Option(help="A hub name or a folder.")],
    prompts: Annotated[Path, typer.Option(exists=True, help="As for the race.")] = PROMPTS,
) -> None:
    Checkpoint.fetch(model)
    print(f"{machine.cpu_name()}, {machine.threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        environment = {name: x for name, x in os.environ.items() if not name.startswith("JAX_")}
        environment |= {"XDG_CACHE_HOME": folder, "HF_HOME": constants.HF_HOME}

        def report(label: str, *words: str, **variables: str) -> None:
            command, start = [Path(sys.executable).with_name("jax-spec"), *words], perf_counter()
            subprocess.run(command, env=environment | variables, check=True, capture_output=True)
            print(f"{label}: {perf_counter() - start:.2f} s", flush=True)

        generate = "generate", "--model", model, "--max-tokens", "32"
        report("--help", "--help")
        report("A first answer of 32 tokens", *generate, "Why is the sky blue?")
        report("A second", *generate, "Why is grass green?")
        report("A third, offline", *generate, "Why is snow white?", HF_HUB_OFFLINE="1")

        texts = [text for text in select(prompts, 10**9, 0) if len(text) < 400]
        (file := Path(folder, "in.jsonl")).write_text(
            "".join(json.dumps({"prompt": x}) + "\n" for x in texts)
        )
        for run in "first", "second":
            files = "--prompts", str(file), "--output", f"{folder}/{run}.jsonl"
            report(f"A file of {len(texts)} prompts, the {run} time", *generate, *files)

    engine, chats = Engine.from_pretrained(model), [[{"role": "user", "content": x}] for x in texts]
    for n in 1, 2, 16:  # one for each compiled shape
        engine.generate([[1]], SamplingParams(n=n))
    start = perf_counter()
    engine.generate(chats, SamplingParams(temperature=0, max_tokens=32))
    print(f"The same prompts through a warm Engine: {perf_counter() - start:.2f} s")


if __name__ == "__main__":
    typer.run(main)
