"""The texts that a head is trained on: prompts, given or invented, with the target's answers.

A head that sees many answers to a few prompts learns them by heart. So each prompt is answered
once, and where there are too few, the target writes more that begin as they do.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jax_spec.decode import SamplingParams
from jax_spec.engine import Engine
from jax_spec.engine.prompts import Prompt

OPENING = 3, 10  # the least and most tokens that an invented prompt takes from a given one
LONGEST_INVENTION = 224


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))


def common_start(texts: Iterable[Sequence[int]]) -> list[int]:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
    return [column[0] for column in columns]


def _frame(engine: Engine, prompt: Any) -> tuple[list[int], list[int]]:
    """The tokens before and after the content of a chat's last message."""
    if not isinstance(prompt[0], Mapping):
        return [], []
    a, b = (engine.encode([*prompt[:-1], {**prompt[-1], "content": text}]) for text in "a0")
    head = common_start([a, b])
    return head, common_start(tokens[len(head) :][::-1] for tokens in (a, b))[::-1]


def choose_prompts(
    engine: Engine, given: Sequence[Prompt], numbers: range, rng: np.random.Generator
) -> list[list[int]]:
    """Prompt `i` is `given[i]`, and past the end of `given` it is invented."""
    prompts, openings, tails, params = [], {}, {}, []
    for place, number in enumerate(numbers):
        prompts.append(engine.encode(model := given[number % len(given)]))
        head, tails[place] = _frame(engine, model)
        own = prompts[place][len(head) : len(prompts[place]) - len(tails[place])]
        kept = min(-(-len(own) // 2), int(rng.integers(*OPENING, endpoint=True)))
        opening = head + own[:kept]
        room = engine.max_len // 2 - len(opening + tails[place])
        if number >= len(given) and (most := min(2 * len(own), LONGEST_INVENTION, room)) > 0:
            openings[place] = opening
            params.append(SamplingParams(max_tokens=most, top_p=0.97, seed=_seed(rng)))
    for place, out in zip(openings, engine.generate(list(openings.values()), params), strict=True):
        written = out.token_ids[:-1] if out.finish_reason == "stop" else out.token_ids
        prompts[place] = out.prompt_token_ids + written + tails[place]
    return prompts


def answered(
    engine: Engine, prompts: Sequence[list[int]], params: SamplingParams, rng: np.random.Generator
) -> list[list[int]]:
    """Each prompt, followed by the target's answer."""
    outputs = engine.generate(prompts, [replace(params, seed=_seed(rng)) for _ in prompts])
    return [out.prompt_token_ids + out.token_ids for out in outputs]
