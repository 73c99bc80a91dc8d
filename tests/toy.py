"""A one-layer transformer with a dense cache, written with no knowledge of speculation."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_spec.models import DenseModel

SIZE = 8


def apply(params, tokens, positions, mask, cache, write_index):
    x = params["tokens"][tokens] + params["positions"][positions]
    cache = jax.vmap(lambda rows, new, at: jax.lax.dynamic_update_slice(rows, new, (at, 0)))(
        cache, x, write_index
    )
    weights = jax.nn.softmax(x @ params["query"] @ cache.swapaxes(1, 2), where=mask)
    return (x + 2 * weights @ cache) @ params["output"], cache


def make_cache(slots, length):
    return jnp.zeros((slots, length, SIZE))


def toy(vocab, seed=0, noise=0.0):
    """With `noise`, a rough copy of the model with the same seed."""
    rng, other = np.random.default_rng(seed), np.random.default_rng(seed + 1)
    shapes = {
        "tokens": (vocab, SIZE),
        "positions": (128, SIZE),
        "query": (SIZE, SIZE),
        "output": (SIZE, vocab),
    }
    params = {
        name: np.float32(rng.normal(0, 0.4, shape) + other.normal(0, noise, shape))
        for name, shape in shapes.items()
    }
    return DenseModel(jax.device_put(params), apply, make_cache)


def next_logits(model, text):
    """From scratch, in NumPy."""
    params = jax.device_get(model.params)
    x = np.float64(params["tokens"][text] + params["positions"][: len(text)])
    weights = np.exp(x @ (x[-1] @ params["query"]))
    return (x[-1] + 2 * weights / weights.sum() @ x) @ params["output"]
