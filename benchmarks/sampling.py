"""One decode step with top-k, top-p and penalties, against a sort in JAX and against transformers.

python -m benchmarks.sampling
"""

import statistics
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import rich
import torch
import transformers
from rich import box
from rich.table import Table

from benchmarks import machine
from jax_spec import SamplingParams, decode

TEMPERATURE, TOP_K, TOP_P, REPETITION, FREQUENCY = 0.8, 50, 0.9, 1.1, 0.2
HISTORY, ROUNDS, TRIPS = 1000, 100, 8
BARE = {"stop_words": 0, "bad_words": 0, "logit_bias": 0, "logprobs": 0}

Runner = Callable[[], object]


def ours(logits: np.ndarray, history: np.ndarray, ngram: int = 0, **room: int) -> Runner:
    (n, vocab), length = logits.shape, history.shape[1]
    limits = decode.Limits(vocab_size=vocab, max_len=length + ROUNDS * TRIPS + 99, **room)
    params = SamplingParams(
        temperature=TEMPERATURE,
        top_k=TOP_K,
        top_p=TOP_P,
        repetition_penalty=REPETITION,
        frequency_penalty=FREQUENCY,
        no_repeat_ngram_size=ngram,
        max_tokens=None,
    )
    state = decode.setup(
        decode.init(n, limits), np.arange(n), decode.prepare(limits, history, params)
    )
    return in_a_loop(lambda state, logits: decode.step(state, logits)[0], state, logits)


def sorting(logits: np.ndarray, history: np.ndarray) -> Runner:
    """The usual sampler for per-request settings: a sort, a running sum and a table of counts."""
    rows = np.arange(len(logits))

    def step(state: tuple[jax.Array, jax.Array], x: jax.Array) -> tuple[jax.Array, jax.Array]:
        key, counts = state
        x = jnp.where(counts > 0, jnp.where(x < 0, x * REPETITION, x / REPETITION), x)
        x = (x - FREQUENCY * counts) / TEMPERATURE
        ranked = -jnp.sort(-x)
        probs = jax.nn.softmax(ranked, where=jnp.arange(x.shape[1]) < TOP_K)
        floor = ranked.min(
            1, where=(jnp.cumsum(probs, 1) - probs < TOP_P) & (probs > 0), initial=jnp.inf
        )
        key, draw = jax.random.split(key)
        tokens = jax.random.categorical(draw, jnp.where(x >= floor[:, None], x, -jnp.inf))
        return key, counts.at[rows, tokens].add(1)

    counts = jnp.zeros(logits.shape, jnp.int32).at[rows[:, None], history].add(1)
    return in_a_loop(
        step, (jax.random.key(0), counts), logits, trips=1 if len(logits) > 1 else TRIPS
    )


def in_a_loop(step: Callable, state: object, logits: np.ndarray, trips: int = TRIPS) -> Runner:
    """As in a user's jitted loop, where no step pays for a dispatch."""
    loop = jax.jit(
        lambda state, x: jax.lax.fori_loop(0, trips, lambda _, s: step(s, x), state),
        donate_argnums=0,
    )
    on_device = jnp.asarray(logits)

    def run() -> int:
        nonlocal state
        state = jax.block_until_ready(loop(state, on_device))
        return trips

    return run


def processors(logits: np.ndarray, history: np.ndarray) -> Runner:
    chain = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(REPETITION),
            transformers.TemperatureLogitsWarper(TEMPERATURE),
            transformers.TopKLogitsWarper(TOP_K),
            transformers.TopPLogitsWarper(TOP_P),
        ]
    )
    ids, scores = torch.tensor(history), torch.tensor(logits)
    return lambda: len([torch.multinomial(chain(ids, scores).softmax(-1), 1)])


def per_step(runners: list[Runner], rounds: int) -> list[float]:
    """Median seconds. The runners take turns, so that noise meets them alike."""
    steps = [run() for run in runners]
    times = [[timeit.timeit(run, number=1) for run in runners] for _ in range(rounds)]
    return [
        statistics.median(column) / count
        for column, count in zip(zip(*times, strict=True), steps, strict=True)
    ]


def main() -> None:
    rng = np.random.default_rng(0)
    columns = (
        "batch",
        "vocabulary",
        "jax_spec, ms",
        "sort / ours",
        "transformers / ours",
        "unused features",
    )
    table = Table(
        *columns, title=f"{machine.cpu_name()}, {machine.threads()} threads", box=box.SIMPLE
    )
    for n, vocab in (1, 49152), (1, 151936), (64, 49152), (64, 151936):
        inputs = (
            np.float32(3 * rng.standard_normal((n, vocab))),
            rng.integers(vocab, size=(n, HISTORY)),
        )
        full, bare = per_step([ours(*inputs), ours(*inputs, **BARE)], ROUNDS if n == 1 else 15)
        peers = per_step([sorting(*inputs), processors(*inputs)], 1 if n > 1 else 5)
        table.add_row(
            str(n),
            str(vocab),
            f"{1e3 * full:.3f}",
            *(f"{peer / full:.0f}" for peer in peers),
            f"{full / bare - 1:+.1%}",
        )
    rich.print(table)

    lengths, logits = (1_000, 10_000, 100_000), np.float32(3 * rng.standard_normal((1, 49152)))
    runners = [ours(logits, rng.integers(2000, size=(1, length)), ngram=3) for length in lengths]
    for length, seconds in zip(lengths, per_step(runners, ROUNDS), strict=True):
        print(f"With an n-gram ban too, after {length} tokens: {1e3 * seconds:.3f} ms")


if __name__ == "__main__":
    main()
