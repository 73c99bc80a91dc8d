"""Memory over thousands of mixed requests, then one prompt that fills the whole context.

python -m benchmarks.endurance --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

from time import perf_counter

import numpy as np
import typer

from benchmarks import machine
from jax_spec import Engine, SamplingParams

KINDS = [
    {},
    {"temperature": 0},
    {"n": 2, "top_p": 0.9},
    {"stop": ["e"], "logprobs": 3},
    {"frequency_penalty": 1, "bad_words": ["the"]},
]


def main(model: str = typer.Option(...), requests: int = 5000) -> None:
    engine, rng = Engine.from_pretrained(model), np.random.default_rng(0)
    system = rng.integers(1000, size=(4, 33)).tolist()
    for done in range(0, requests, 100):
        prompts = [
            system[rng.integers(4)] + rng.integers(1000, size=rng.geometric(1 / 10)).tolist()
            for _ in range(100)
        ]
        params = [
            SamplingParams(max_tokens=int(rng.geometric(1 / 5)), **KINDS[i % len(KINDS)])
            for i in range(99)
        ]
        engine.generate(prompts, [*params, SamplingParams(num_beams=3, max_tokens=3)])
        if (done + 100) % (requests // 10) < 100:
            print(f"{done + 100} requests: {machine.resident_memory() / 1e9:.3f} GB", flush=True)

    prompt, start = rng.integers(1000, size=engine.max_len - 8).tolist(), perf_counter()
    [out] = engine.generate([prompt], SamplingParams(max_tokens=None, ignore_eos=True))
    print(
        f"{len(prompt)} + {len(out.token_ids)} tokens of {engine.max_len}: "
        f"{out.finish_reason}, {perf_counter() - start:.1f} s"
    )


if __name__ == "__main__":
    typer.run(main)
