"""Records which experts a real model chooses, for `benchmarks.balance --loads`.

python -m benchmarks.expert_loads --model M --prompts FILE --output counts.npy
"""

from pathlib import Path

import numpy as np
import typer

from benchmarks.prompts import select
from jax_spec import Engine, SamplingParams


def main(
    model: str = typer.Option(...),
    prompts: Path = typer.Option(...),
    output: Path = typer.Option(...),
    per_category: int = 8,
) -> None:
    engine = Engine.from_pretrained(model, draft=None, slots=8)
    texts = select(prompts, per_category, 0)
    for index in np.random.default_rng(0).permutation(len(texts)):
        engine.add(
            [{"role": "user", "content": texts[index]}], SamplingParams(max_tokens=32, seed=0)
        )
    totals = []
    while engine.busy:
        engine.step()
        totals.append(engine.stats.expert_counts)
    np.save(output, np.diff(totals, axis=0, prepend=0))


if __name__ == "__main__":
    typer.run(main)
