"""Turns the text in a request into token ids."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jax_spec.decode import SamplingParams
from jax_spec.engine.tokenizer import Messages, Tokenizer

Prompt = str | Sequence[int] | Messages

MAX_CHARACTERS_PER_TOKEN = 128  # a longer text is refused before it is tokenised


def _required(tokenizer: Tokenizer | None, purpose: str) -> Tokenizer:
    if tokenizer is None:
        raise ValueError(f"{purpose} needs a tokenizer, and this Engine has none")
    return tokenizer


def encode(prompt: Any, tokenizer: Tokenizer | None, max_len: int) -> list[int]:
    """Token ids, unchecked. Whatever is far too long is refused before any work on it."""
    size = (
        prompt.size if isinstance(prompt, np.ndarray | jax.Array) else operator.length_hint(prompt)
    )
    if size > max_len and not isinstance(prompt, str):
        raise ValueError(f"the prompt has {size} tokens or messages, and max_len is {max_len}")
    if isinstance(prompt, np.ndarray | jax.Array):
        prompt = prompt.tolist()
    if not isinstance(prompt, str | list | tuple | range):
        raise ValueError(
            f"a prompt is text, a list of token ids or a list of messages, not {prompt!r:.60}"
        )
    if not prompt:
        raise ValueError("the prompt is empty")
    items: Any = prompt
    chat = isinstance(items[0], Mapping)
    if not (chat or isinstance(prompt, str)):
        return [
            token.item() if isinstance(token, np.integer | jax.Array) else token for token in items
        ]

    tokenizer = _required(tokenizer, "a text prompt")
    text = tokenizer.render(items) if chat else items
    if len(text) > MAX_CHARACTERS_PER_TOKEN * max_len:
        raise ValueError(f"the prompt has {len(text)} characters, too many for max_len {max_len}")
    if not (tokens := tokenizer.encode(text, special_tokens=not chat)):  # a template writes its own
        raise ValueError("the prompt is empty once it is tokenised")
    return tokens


def spell_out(params: SamplingParams, tokenizer: Tokenizer | None, most: int) -> SamplingParams:
    """Replace each bad word that is text by its spellings in tokens."""
    if params.stop:
        _required(tokenizer, "stop")
    if len(params.bad_words) > most:
        raise ValueError(f"bad_words has {len(params.bad_words)} entries, and the limit is {most}")
    words: list[Sequence[int]] = []
    for word in params.bad_words:
        words += (
            _required(tokenizer, "bad_words as text").spellings(word)
            if isinstance(word, str)
            else [word]
        )
    return replace(params, bad_words=words) if words else params
