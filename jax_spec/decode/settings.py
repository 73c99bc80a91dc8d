"""Requests as arrays, so that one compiled step serves any mix of them."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from jax_spec.decode.params import GREEDY_BELOW, SamplingParams, is_integer
from jax_spec.kernels.noise import stream_key
from jax_spec.pytree import pytree

EARLY_STOPPING = {False: 0, True: 1, "never": 2}


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The static sizes of a decode state. A request that needs more is refused."""

    vocab_size: int
    max_len: int  # prompt and output together
    stop_token_ids: int = 32  # the model's end ids included
    stop_words: int = 16
    bad_words: int = 256
    word_length: int = 16  # tokens in a stop word or a bad word
    logit_bias: int = 1024
    logprobs: int = 20
    num_beams: int = 8


@pytree
class Settings:
    """`SamplingParams` by slot. Lists are padded with -1, and words on their left."""

    key: UInt32[Array, "n 2"]
    temperature: Float32[Array, " n"]
    top_k: Int32[Array, " n"]
    top_p: Float32[Array, " n"]
    min_p: Float32[Array, " n"]
    top_p_decay: Float32[Array, " n"]
    top_p_min: Float32[Array, " n"]
    top_p_reset_id: Int32[Array, " n"]
    max_tokens: Int32[Array, " n"]
    min_tokens: Int32[Array, " n"]
    stop_token_ids: Int32[Array, "n stop_token_ids"]
    stop_words: Int32[Array, "n stop_words word_length"]
    bias_ids: Int32[Array, "n logit_bias"]
    biases: Float32[Array, "n logit_bias"]
    repetition_penalty: Float32[Array, " n"]
    presence_penalty: Float32[Array, " n"]
    frequency_penalty: Float32[Array, " n"]
    bad_words: Int32[Array, "n bad_words word_length"]
    no_repeat_ngram_size: Int32[Array, " n"]
    logprobs: Int32[Array, " n"]
    processed_logprobs: Bool[Array, " n"]
    length_penalty: Float32[Array, " n"]
    diversity_rate: Float32[Array, " n"]
    early_stopping: Int32[Array, " n"]
    posterior_threshold: Float32[Array, " n"]
    posterior_alpha: Float32[Array, " n"]

    @property
    def greedy(self) -> Bool[Array, " n"]:
        """Whether each request takes the likeliest token."""
        return self.temperature < GREEDY_BELOW


@pytree
class Requests:
    """Prompts and their settings, ready to enter slots."""

    prompts: Int32[Array, "n width"]
    lengths: Int32[Array, " n"]
    settings: Settings
    processor_state: Any = None  # stacked; None starts each from the processor's own


def check(
    limits: Limits, prompt: Sequence[int], params: SamplingParams, end_ids: Collection[int] = ()
) -> None:
    """Raise a `ValueError` that names whatever does not fit the limits or the vocabulary."""
    if any(isinstance(word, str) for word in params.bad_words):
        raise ValueError("bad_words given as text need a tokenizer; give lists of token ids")
    words: dict[str, Sequence[Any]] = {
        "stop_words": params.stop_words,
        "bad_words": params.bad_words,
    }
    sizes = {name: len(entries) for name, entries in words.items()} | {
        "stop_token_ids": len({*params.stop_token_ids, *end_ids}),
        "logit_bias": len(params.logit_bias),
        "logprobs": params.logprobs or 0,
        "num_beams": params.num_beams,
    }
    for name, size in sizes.items():
        if size > getattr(limits, name):
            raise ValueError(
                f"{name} needs room for {size}, and the limit is {getattr(limits, name)}"
            )
    for name, entries in words.items():
        if (longest := max(map(len, entries), default=0)) > limits.word_length:
            raise ValueError(
                f"{name} has one of {longest} tokens, and the limit is {limits.word_length}"
            )
    if len(prompt) > limits.max_len:
        raise ValueError(f"the prompt has {len(prompt)} tokens, and max_len is {limits.max_len}")
    tokens = {
        name: [token for word in entries for token in word] for name, entries in words.items()
    } | {
        "the prompt": prompt,
        "stop_token_ids": params.stop_token_ids,
        "logit_bias": params.logit_bias,
        "top_p_reset_id": [params.top_p_reset_id or 0],
    }
    for name, ids in tokens.items():
        for token in ids:
            if not ((type(token) is int or is_integer(token)) and 0 <= token < limits.vocab_size):
                raise ValueError(
                    f"{name} holds {token!r:.40}, not a token id below {limits.vocab_size}"
                )


def _padded(values: Collection[float], size: int, dtype: type = np.int32) -> np.ndarray:
    row: np.ndarray = np.full(size, -1, dtype)
    row[: len(values)] = list(values)
    return row


def _words(words: Sequence[Any], count: int, length: int) -> np.ndarray:
    table = np.full((count, length), -1, np.int32)
    for row, word in zip(table, words, strict=False):
        row[length - len(word) :] = word
    return table


def _settings(
    limits: Limits, params: SamplingParams, end_ids: Collection[int], sample: int
) -> Settings:
    stop_ids = {*params.stop_token_ids, *(() if params.ignore_eos else end_ids)}
    floats = "temperature top_p min_p top_p_decay top_p_min length_penalty posterior_threshold"
    penalties = "repetition_penalty presence_penalty frequency_penalty"
    fields: dict[str, Any] = {
        **{name: np.float32(getattr(params, name)) for name in f"{floats} {penalties}".split()},
        **{
            name: np.int32(getattr(params, name) or 0)
            for name in ["top_k", "min_tokens", "no_repeat_ngram_size", "logprobs"]
        },
        "key": stream_key(
            secrets.randbits(64) if params.seed is None else int(params.seed), sample
        ),
        "top_p_reset_id": np.int32(-1 if params.top_p_reset_id is None else params.top_p_reset_id),
        "max_tokens": np.int32(min(params.max_tokens or limits.max_len, limits.max_len)),
        "stop_token_ids": _padded(stop_ids, limits.stop_token_ids),
        "stop_words": _words(params.stop_words, limits.stop_words, limits.word_length),
        "bad_words": _words(params.bad_words, limits.bad_words, limits.word_length),
        "bias_ids": _padded(params.logit_bias, limits.logit_bias),
        "biases": _padded(params.logit_bias.values(), limits.logit_bias, np.float32),
        "processed_logprobs": np.bool_(params.logprobs_mode == "processed_logprobs"),
        "diversity_rate": np.float32(params.beam_search_diversity_rate),
        "early_stopping": np.int32(EARLY_STOPPING[params.early_stopping]),
        "posterior_alpha": np.float32(params.posterior_alpha or params.posterior_threshold**0.5),
    }
    return Settings(**fields)


def prepare(
    limits: Limits,
    prompts: Sequence[Sequence[int]],
    params: SamplingParams | Sequence[SamplingParams],
    *,
    end_ids: Collection[int] = (),
    samples: Sequence[int] | None = None,
) -> Requests:
    """Check requests and turn them into arrays, on the host. Each takes one slot.

    `samples` numbers the completions of one seeded request, which then draw distinct streams.
    """
    each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
    if len(each) != len(prompts) or len(prompts) == 0:
        raise ValueError(f"got {len(prompts)} prompts and {len(each)} SamplingParams")
    prompts = [p.tolist() if isinstance(p, np.ndarray | jax.Array) else p for p in prompts]
    rows = []
    for prompt, one, sample in zip(prompts, each, samples or [0] * len(prompts), strict=True):
        check(limits, prompt, one, end_ids)
        if one.stop:
            raise ValueError("stop strings need the Engine's tokenizer; give stop_words instead")
        settings = _settings(limits, one, end_ids, sample)
        row: Any = (
            _padded(prompt, limits.max_len),
            np.int32(len(prompt)),
            settings,
            one.processor_state,
        )
        rows.append(Requests(*row))
    if len({one.processor_state is None for one in each}) > 1:
        raise ValueError("processor_state must be given for all of these requests, or for none")
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
