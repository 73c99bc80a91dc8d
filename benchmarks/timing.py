"""The work that every system is given, and the one stopwatch that times them all."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

# A system generates for one prompt, and calls `emit(new token ids, passes so far)` as it goes.
Emit = Callable[[Iterable[int], int], None]
Generate = Callable[[list[int], Emit], None]


@dataclass(frozen=True)
class System:
    generate: Generate
    version: str


@dataclass(frozen=True)
class Workload:
    folder: Path
    warm_up: list[int]
    prompts: list[list[int]]
    end_ids: list[int]
    max_tokens: int

    @property
    def max_len(self) -> int:
        return max(map(len, [self.warm_up, *self.prompts])) + self.max_tokens


@dataclass(frozen=True)
class Request:
    prompt_tokens: int
    prefill_seconds: float  # Until the first token.
    decode_tokens: int  # Those that arrived later than the first.
    decode_seconds: float
    steps: int
    token_ids: list[int]


@dataclass(frozen=True)
class Result:
    """One system's requests. Rates divide totals, so each token weighs the same."""

    version: str
    peak_bytes: int
    requests: list[Request]

    @property
    def decode_rate(self) -> float:
        seconds = sum(r.decode_seconds for r in self.requests)
        return sum(r.decode_tokens for r in self.requests) / seconds if seconds else math.nan

    @property
    def prefill_rate(self) -> float:
        seconds = sum(r.prefill_seconds for r in self.requests)
        return sum(r.prompt_tokens for r in self.requests) / seconds

    @property
    def tokens_per_step(self) -> float:
        return sum(len(r.token_ids) for r in self.requests) / sum(r.steps for r in self.requests)


def time_request(generate: Generate, prompt: list[int]) -> Request:
    arrivals = []
    start = perf_counter()
    generate(prompt, lambda ids, steps: arrivals.append((perf_counter(), list(ids), steps)))
    times, pieces, steps = zip(*arrivals, strict=True)
    return Request(
        prompt_tokens=len(prompt),
        prefill_seconds=times[0] - start,
        decode_tokens=sum(map(len, pieces[1:])),
        decode_seconds=times[-1] - times[0],
        steps=int(steps[-1]),
        token_ids=[int(token) for piece in pieces for token in piece],
    )
