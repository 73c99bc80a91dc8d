"""Attention and sampling on their own, and cuDNN on the same attention."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.gpu_common import Figures, Measurements, milliseconds
from jax_spec.commands.check import attention_case
from jax_spec.kernels.sampling import draw, truncate

HEADS = Q_HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
# Requests, the context of each, and the nodes of its tree. The last two outgrow any L2 cache.
ATTENTION = [(1, 1024, 1), (1, 1024, 64), (1, 65536, 1), (64, 1024, 1)]
TINY_ATTENTION = [(2, 16, 2)]
TRIPS = 16


def _chained(call: Callable[..., jax.Array], first: jax.Array, *rest: Any) -> float:
    """Milliseconds per call, when each feeds the next on the device: dispatch would swamp one."""
    loop = jax.jit(lambda x, *rest: lax.fori_loop(0, TRIPS, lambda _, x: call(x, *rest), x))
    rest = jax.device_put(rest)
    return milliseconds(lambda x: loop(x, *rest), jnp.asarray(first), 2) / TRIPS


def _paged(requests: int, context: int, nodes: int) -> float:
    case = attention_case(
        np.random.default_rng(0), [(context - nodes, 0, nodes)] * requests, heads=HEADS
    )
    return _chained(functools.partial(case.kernel, **case.statics), *case.operands)


def _dense(requests: int, context: int, nodes: int) -> float:
    q, k, v = (
        jax.random.normal(jax.random.key(i), (requests, *shape, HEAD_SIZE), jnp.bfloat16)
        for i, shape in enumerate([(nodes, Q_HEADS), (context, KV_HEADS), (context, KV_HEADS)])
    )
    mask = np.tri(nodes, context, context - nodes, bool)[None, None] if nodes > 1 else None
    library = "cudnn" if jax.default_backend() == "gpu" else "xla"
    attend = functools.partial(jax.nn.dot_product_attention, implementation=library)
    return _chained(attend, q, k, v, None, mask)


def _attention(time: Callable[..., float], tiny: bool) -> Measurements:
    def measure(requests: int, context: int, nodes: int) -> Figures:
        ms, read = time(requests, context, nodes), 4 * requests * context * KV_HEADS * HEAD_SIZE
        return {"ms": ms, "GB/s": read / ms / 1e6}

    for work in TINY_ATTENTION if tiny else ATTENTION:
        yield "attention: {} x {} keys, {} nodes".format(*work), functools.partial(measure, *work)


def _sampling(n: int, vocab: int, k: int, p: float) -> Figures:
    def sample(tokens: jax.Array, logits: jax.Array, live: jax.Array, *settings: jax.Array) -> Any:
        scores = truncate(logits + 1e-9 * tokens[:, None], live, *settings)
        return draw(scores, live, ~live, jnp.stack([tokens, tokens], 1).astype(jnp.uint32))

    logits, ones = 3 * jax.random.normal(jax.random.key(0), (n, vocab)), np.ones(n, np.float32)
    settings = ones, np.full(n, k, np.int32), p * ones, 0 * ones
    return {"ms": _chained(sample, jnp.arange(n), logits, ones > 0, *settings)}


def measurements(tiny: bool) -> Measurements:
    yield from _attention(_paged, tiny)
    for work in [(2, 99, 5, 0.9)] if tiny else [(64, 2**17, 50, 0.9), (64, 2**17, 0, 0.9)]:
        name = "sampling: {} x {} tokens, top-k {}, top-p {}".format(*work)
        yield name, functools.partial(_sampling, *work)


def rivals(tiny: bool) -> Measurements:
    return _attention(_dense, tiny)
