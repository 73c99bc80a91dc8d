"""Training examples: texts with the target's hidden states, laid end to end."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jax_spec import ragged
from jax_spec.engine.scheduler import blocks_for
from jax_spec.kernels.select import top_k
from jax_spec.models import Decoder
from jax_spec.pytree import only, pytree
from jax_spec.training.texts import common_start

CHUNK = 256


@pytree
class Examples:
    """One entry per token. The leading axes are [tokens] as read, or [batch, length]."""

    tokens: Int32[Array, "*positions"]
    text: Int32[Array, "*positions"]  # differs between neighbouring texts
    hidden: Float[
        Array, "*positions taps hidden"
    ]  # the head's features, then the normed last state
    best: Int32[Array, "*positions"]  # the target's likeliest next token


@functools.partial(jax.jit, static_argnames="taps", donate_argnames="cache")
def _read_chunk(
    model: Decoder,
    cache: ragged.KVCache,
    ids: Array,
    seen: Array,
    count: Array,
    taps: tuple[int, ...],
) -> tuple[ragged.KVCache, Array, Array]:
    table = jnp.arange(cache.keys.shape[1], dtype=jnp.int32)[None]
    batch = ragged.pack_chunks(
        jnp.zeros(1, jnp.int32),
        table,
        seen[None],
        count[None],
        count[None],
        ids[None],
        rows=CHUNK,
        logit_rows=CHUNK,
    )
    cache, output = model.forward(cache, batch, (*taps, model.config.layers))
    rows = only(batch.seq >= 0, jnp.arange(CHUNK, dtype=jnp.int32))
    _, best = top_k(output.logits, rows, k=1, vocab_size=model.config.vocab_size)
    return cache, jnp.stack(output.hidden, 1).astype(jnp.bfloat16), best[:, 0]


def read(
    model: Decoder, taps: tuple[int, ...], texts: Iterable[Sequence[int]], context: int = 48
) -> Examples:
    """Run the target over token lists, on the host.

    What a text shares with the one before it, such as its prompt, is not computed again, and only
    the last `context` tokens of it are kept.
    """
    max_len = len(model.rotations[0])
    cache = jax.jit(model.init_cache, static_argnums=0)(
        ragged.Layout(1, max_len, blocks_for(max_len))
    )
    ids, best = np.zeros(max_len, np.int32), np.zeros(max_len, np.int32)
    hidden = np.zeros((max_len, len(taps) + 1, model.config.hidden_size), jnp.bfloat16)

    def each() -> Iterator[tuple[np.ndarray, ...]]:
        nonlocal cache
        previous: list[int] = []
        for number, text in enumerate(map(list, texts)):
            if len(text) > max_len:
                raise ValueError(f"text {number} has {len(text)} tokens, and max_len is {max_len}")
            shared = len(common_start([previous, text]))
            previous = text
            ids[: len(text)] = text
            for start in range(shared, len(text), CHUNK):
                count = min(CHUNK, len(text) - start)
                cache, *results = _read_chunk(
                    model, cache, ids, np.int32(start), np.int32(count), taps
                )
                hidden[start : start + count], best[start : start + count] = (
                    np.asarray(x)[:count] for x in results
                )
            kept = np.arange(max(0, shared - context), len(text))
            yield ids[kept], np.full(len(kept), number, np.int32), hidden[kept], best[kept]

    columns: Any = map(np.concatenate, zip(*each(), strict=True))
    return Examples(*columns)


def sample(
    shards: Sequence[Examples], rng: np.random.Generator, batch: int, length: int
) -> Examples:
    """Random windows, each from one shard. A short shard wraps around."""
    sizes = np.array([len(shard.tokens) for shard in shards])
    windows = []
    for index in rng.choice(len(shards), batch, p=sizes / sizes.sum()):
        laps, where = np.divmod(rng.integers(sizes[index]) + np.arange(length), sizes[index])
        shard = shards[index]
        text = shard.text[where] + np.int32(laps * sizes[index])
        windows.append(Examples(shard.tokens[where], text, shard.hidden[where], shard.best[where]))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *windows)
