"""Checks that a user's model is fit for tree speculation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from jax_spec import decode, speculate
from jax_spec.drafters import Context, Drafter, NoDraft
from jax_spec.models import Model
from jax_spec.pytree import pytree, static, take
from jax_spec.tree import Tree


@pytree
class Oracle(Drafter):
    """Knows each slot's whole text, and hides each right token behind a wrong elder sibling."""

    texts: Int32[Array, "slots max_len"]
    stumble_every: int = static(default=0)  # positions; 0 never errs

    def propose(self, state: Any, context: Context) -> tuple[Any, Tree]:
        nodes, slots = jnp.arange(context.sizes.tree_size), context.slots[:, None]
        positions = take(context.decode.lengths, slots) + (nodes - 1) // 2
        wrong = (nodes % 2 == 1) | (self.stumble_every > 0) & (
            (positions + slots) % max(self.stumble_every, 1) == 0
        )
        tokens = (self.texts[slots, positions] + wrong * (1 + nodes % 2)) % context.sizes.vocab_size
        return state, Tree.of(tokens, jnp.maximum((nodes - 1) // 2 * 2, -1)[None], 0.99**nodes)


def check_model(
    model: Model, vocab_size: int, *, tolerance: float = 1e-3, slots: int = 4, length: int = 24
) -> float:
    """Compare speculation with plain decoding, one token per pass, on the same random texts.

    The texts have prompts of unequal length, and the trees unequal acceptance. Returns the largest
    gap between log-probs, and raises a `ValueError` if that exceeds `tolerance`.
    """
    texts = np.random.default_rng(0).integers(vocab_size, size=(slots, length), dtype=np.int32)
    limits = decode.Limits(vocab_size=vocab_size, max_len=length)
    prompts = [text[: 1 + 3 * slot % (length // 2)] for slot, text in enumerate(texts)]
    params = [
        decode.SamplingParams(max_tokens=None, processor_state=np.roll(text, -len(prompt)))
        for text, prompt in zip(texts, prompts, strict=True)
    ]
    requests = decode.prepare(limits, prompts, params)  # type: ignore[arg-type]
    dictation = decode.Processor(
        texts[0],
        process=lambda rest, logits: jnp.where(jnp.arange(vocab_size) == rest[0], logits, -jnp.inf),
        advance=lambda rest, token: jnp.roll(rest, -1),
    )

    def log_probs(model: Model, drafter: Drafter, rows: int) -> Array:
        text = decode.setup(decode.init(slots, limits, dictation), jnp.arange(slots), requests)
        state, _ = speculate.run(
            model, drafter, speculate.init(model, drafter, text, tree_size=9), rows=rows
        )
        return jnp.where(state.decode.lengths[:, None] == length, state.decode.log_probs, jnp.nan)

    compiled = jax.jit(log_probs, static_argnames="rows")
    gaps = np.abs(
        compiled(model, NoDraft(), slots)
        - compiled(model, Oracle(jnp.asarray(texts), 5), 9 * slots)
    )
    if not gaps.max() <= tolerance:
        slot, position = np.argwhere(~(gaps <= tolerance))[0]
        raise ValueError(
            f"under speculation, slot {slot} has a log-prob at position {position} "
            f"that is off by {gaps[slot, position]:.3g}. "
            "The model must use the given positions and mask, and write its cache at write_index."
        )
    return float(gaps.max())
