"""Reductions over chosen rows of logits. Row -1 is idle. Columns past `vocab_size` are padding."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from jax_spec.kernels.native import kernel
from jax_spec.pytree import only, take

Logits = Float[Array, "logit_rows columns"]


def read_rows(
    logits: Logits, rows: Int32[Array, " n"], vocab_size: int
) -> Float32[Array, "n vocab"]:
    if not 0 < vocab_size <= logits.shape[1]:
        raise ValueError(f"logits of width {logits.shape[1]} do not cover {vocab_size} tokens")
    return take(logits, rows)[:, :vocab_size].astype(jnp.float32)


@kernel()
def log_sum_exp(
    logits: Logits, rows: Int32[Array, " n"], *, vocab_size: int
) -> Float32[Array, " n"]:
    """What to subtract from a row's logits to get log-probs; 0 for an idle row."""
    return jnp.where(rows >= 0, jax.nn.logsumexp(read_rows(logits, rows, vocab_size), -1), 0)


@kernel()
def top_k(
    logits: Logits, rows: Int32[Array, " n"], *, k: int, vocab_size: int
) -> tuple[Float32[Array, "n k"], Int32[Array, "n k"]]:
    """The best `k` logits and their tokens, ties to the lower id, padded with -inf and -1."""
    if k < 1:
        raise ValueError("k must be positive")
    x = read_rows(logits, rows, vocab_size)
    x = jnp.where((rows >= 0)[:, None] & ~jnp.isnan(x), x, -jnp.inf)
    x = jnp.pad(x, [(0, 0), (0, max(0, k - vocab_size))], constant_values=-jnp.inf)
    values, tokens = lax.top_k(x, k)
    return values, only(values > -jnp.inf, tokens)


def top_log_probs(
    logits: Logits, rows: Int32[Array, " n"], k: int, vocab_size: int
) -> tuple[Float32[Array, "n k"], Int32[Array, "n k"]]:
    """Like `top_k`, as log-probs."""
    values, tokens = top_k(logits, rows, k=k, vocab_size=vocab_size)
    return values - log_sum_exp(logits, rows, vocab_size=vocab_size)[:, None], tokens
