"""The model shapes and the stopwatch that the GPU benchmarks share."""

import statistics
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TypeVar

import jax

from jax_spec.models import Config

T = TypeVar("T")
Figures = dict[str, float]
Measurements = Iterator[tuple[str, Callable[[], Figures]]]


def _shape(
    family: str, vocab: int, hidden: int, inner: int, layers: int, heads: int, tied: bool
) -> Config:
    return Config.read(
        {
            "model_type": family,
            "vocab_size": vocab,
            "hidden_size": hidden,
            "intermediate_size": inner,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": min(heads, 8),
            "head_dim": hidden // heads,
            "tie_word_embeddings": tied,
            "torch_dtype": "bfloat16",
        }
    )


LLAMA_8B = _shape("llama", 128256, 4096, 14336, 32, 32, tied=False)
QWEN_1_7B = _shape("qwen3", 151936, 2048, 6144, 28, 16, tied=True)
TINY = _shape("llama", 64, 64, 64, 1, 1, tied=True)


def seconds(work: Callable[[], object]) -> float:
    start = perf_counter()
    jax.block_until_ready(work())
    return perf_counter() - start


def milliseconds(advance: Callable[[T], T], state: T, calls: int) -> float:
    """Per call: the median of three runs of calls that queue up, after one that compiles."""

    def run(calls: int) -> T:
        nonlocal state
        for _ in range(calls):
            state = advance(state)
        return state

    jax.block_until_ready(run(1))
    return 1e3 * statistics.median(seconds(lambda: run(calls)) for _ in range(3)) / calls
