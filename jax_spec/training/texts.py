"""The texts that a head is trained on: prompts, given or invented, with the target's answers.

A head that sees many answers to a few prompts learns them by heart. So each prompt is answered
once, and where there are too few, the target writes more that begin as they do.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from jax_spec.decode import SamplingParams
from jax_spec.engine import Engine

OPENING = 3, 10  # the least and most tokens that an invented prompt takes from a given one
LONGEST_INVENTION = 224


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))


def common_start(texts: Iterable[Sequence[int]]) -> list[int]:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
    return [column[0] for column in columns]


def choose_prompts(
    engine: Engine, given: Sequence[list[int]], numbers: range, rng: np.random.Generator
) -> list[list[int]]:
    """Prompt `i` is `given[i]`, and past the end of `given` it is invented."""
    head = common_start(given)  # with the tail, the chat template
    tail = common_start(prompt[len(head) :][::-1] for prompt in given)[::-1]
    prompts = [given[number % len(given)] for number in numbers]
    openings, params = {}, []
    for place, (number, prompt) in enumerate(zip(numbers, prompts, strict=True)):
        own = prompt[len(head) : len(prompt) - len(tail)]
        opening = head + own[: min(len(own) // 2, int(rng.integers(*OPENING, endpoint=True)))]
        room = min(2 * len(own), LONGEST_INVENTION, engine.max_len // 2 - len(opening + tail))
        if number >= len(given) and opening and room > 0:
            openings[place] = opening
            params.append(SamplingParams(max_tokens=room, top_p=0.97, seed=_seed(rng)))
    for place, out in zip(openings, engine.generate(list(openings.values()), params), strict=True):
        written = out.token_ids[:-1] if out.finish_reason == "stop" else out.token_ids
        prompts[place] = out.prompt_token_ids + written + tail
    return prompts


def answered(
    engine: Engine, prompts: Sequence[list[int]], params: SamplingParams, rng: np.random.Generator
) -> list[list[int]]:
    """Each prompt, followed by the target's answer."""
    outputs = engine.generate(prompts, [replace(params, seed=_seed(rng)) for _ in prompts])
    return [out.prompt_token_ids + out.token_ids for out in outputs]
