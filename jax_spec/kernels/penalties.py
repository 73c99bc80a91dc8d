"""Edits, penalties and the ban on repeated n-grams."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from jax_spec.kernels.native import kernel
from jax_spec.kernels.select import Logits, read_rows
from jax_spec.pytree import only, take

MAX_NGRAM = 32


def _add(table: Array, tokens: Int32[Array, " m"], values: Array | int) -> Array:
    return table.at[tokens].add(values, mode="drop", wrap_negative_indices=False)


def _completes_ngram(
    history: Int32[Array, " max_len"], length: Array, size: Array
) -> Bool[Array, " max_len"]:
    """Marks each position that follows an earlier copy of the last `size - 1` tokens."""
    positions = jnp.arange(len(history))
    repeats = (size > 0) & (positions >= size - 1) & (positions < length)

    def compare(back: Array, repeats: Array) -> Array:
        return repeats & ((back >= size) | (jnp.roll(history, back) == history[length - back]))

    return lax.fori_loop(1, MAX_NGRAM, compare, repeats, unroll=True)


@kernel()
def penalize(
    logits: Logits,
    rows: Int32[Array, " n"],
    ids: Int32[Array, "slots max_len"],
    slots: Int32[Array, " n"],
    lengths: Int32[Array, " n"],
    prompt_lengths: Int32[Array, " n"],
    repetition: Float32[Array, " n"],
    presence: Float32[Array, " n"],
    frequency: Float32[Array, " n"],
    ngram_size: Int32[Array, " n"],
    edit_ids: Int32[Array, "n edits"],
    edits: Float32[Array, "n edits"],
    *,
    vocab_size: int,
) -> Float32[Array, "n vocab"]:
    """Add `edits` to the tokens `edit_ids`, then apply each slot's history.

    Repetition and n-grams count the prompt too; presence and frequency count the output alone.
    The result is unspecified where the row is -1.
    """
    history, positions = take(ids, slots), jnp.arange(ids.shape[1])
    known = positions < lengths[:, None]

    def count(wanted: Bool[Array, "n max_len"]) -> Int32[Array, "n vocab"]:
        zeros = jnp.zeros(vocab_size, jnp.int32)
        return jax.vmap(lambda tokens: _add(zeros, tokens, 1))(only(wanted, history))

    def apply_history(x: Float32[Array, "n vocab"]) -> Float32[Array, "n vocab"]:
        damped = jnp.where(x < 0, x * repetition[:, None], x / repetition[:, None])
        x = jnp.where(count(known) > 0, damped, x)
        emitted = count(known & (positions >= prompt_lengths[:, None]))
        x -= jnp.where(emitted > 0, frequency[:, None] * emitted + presence[:, None], 0)
        banned = count(jax.vmap(_completes_ngram)(history, lengths, ngram_size))
        return jnp.where(banned > 0, -jnp.inf, x)

    x = jax.vmap(_add)(read_rows(logits, rows, vocab_size), edit_ids, edits)
    used = (repetition != 1) | (presence != 0) | (frequency != 0) | (ngram_size > 0)
    return lax.cond(used.any(), apply_history, lambda x: x, x)
