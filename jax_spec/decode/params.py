"""What a request asks of the decode layer, as users type it."""

import numbers
import reprlib
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, Literal

from jax_spec.kernels.penalties import MAX_NGRAM

MAX_SAMPLES = 4096
MAX_STOP_STRINGS = 256
MAX_WORD = 1024  # characters or tokens in a stop string, a stop word or a bad word
MAX_ENTRIES = 2**18  # in a list with its inner ones, so that checking it is quick
GREEDY_BELOW = 1e-5


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to decode one request. A bad value raises a `ValueError` that names the field."""

    n: int = 1  # completions per prompt
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 or -1 is off
    top_p: float = 1.0
    min_p: float = 0.0
    top_p_decay: float = 1.0  # multiplies top_p after each token...
    top_p_min: float = 1e-6  # ...down to this floor...
    top_p_reset_id: int | None = None  # ...until this token restores it
    seed: int | None = None

    max_tokens: int | None = 16  # None runs to the end of the context
    min_tokens: int = 0  # nothing stops a request before it has this many
    stop: str | Sequence[str] = ()  # cut from the text
    stop_token_ids: Sequence[int] = ()
    stop_words: Sequence[Sequence[int]] = ()  # token sequences, kept in the text
    ignore_eos: bool = False

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0  # counts the prompt and the output
    presence_penalty: float = 0.0  # these two count the output alone
    frequency_penalty: float = 0.0
    bad_words: Sequence[str | Sequence[int]] = ()
    no_repeat_ngram_size: int = 0
    processor_state: Any = None  # this request's start state for the user's own processor

    logprobs: int | None = None  # how many of the likeliest tokens to report at each position
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"

    num_beams: int = 1
    length_penalty: float = 1.0
    beam_search_diversity_rate: float = 0.0
    early_stopping: bool | Literal["never"] = False

    posterior_threshold: float = 0.09  # these two serve typical acceptance
    posterior_alpha: float | None = None  # by default, the square root of the threshold

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        for name, (expected, holds) in _RULES.items():
            value = getattr(self, name)
            if not (holds(value) or (value is None and name in _COPIES)):
                raise ValueError(f"{name} must be {expected}, not {reprlib.repr(value)}")
            if name in _COPIES:  # so that a queued request cannot change with the caller's lists
                object.__setattr__(self, name, _COPIES[name](value or ()))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})"
            )
        if self.num_beams > 1:
            self._check_beam_search()

    def _check_beam_search(self) -> None:
        if self.n > self.num_beams:
            raise ValueError(f"n ({self.n}) exceeds num_beams ({self.num_beams})")
        unsupported = {
            "temperature": self.temperature not in (0, 1),
            "top_k": self.top_k > 0,
            "top_p": self.top_p < 1,
            "top_p_decay": self.top_p_decay < 1,
            "min_p": self.min_p > 0,
            "stop": bool(self.stop),
            "logprobs": bool(self.logprobs),
        }
        for name, used in unsupported.items():
            if used:
                raise ValueError(f"{name} cannot be combined with beam search (num_beams > 1)")


Rule = tuple[str, Callable[[Any], bool]]


def is_integer(x: Any) -> bool:
    return isinstance(x, numbers.Integral) and not isinstance(x, bool)


def _integer(low: int, high: int = 2**31 - 1) -> Rule:
    return f"an integer from {low} to {high}", lambda x: is_integer(x) and low <= x <= high


def _real(expected: str, holds: Callable[[float], bool]) -> Rule:
    return expected, lambda x: isinstance(x, numbers.Real) and not isinstance(x, bool) and holds(x)  # type: ignore[arg-type]


def _optional(rule: Rule) -> Rule:
    return f"None or {rule[0]}", lambda x: x is None or rule[1](x)


def _list_of(expected: str, holds: Callable[[Any], bool], most: int = MAX_ENTRIES) -> Rule:
    def check(x: Any) -> bool:
        return isinstance(x, list | tuple | set | range) and len(x) <= most and all(map(holds, x))

    return f"a list of up to {most} {expected}", check


def _one_of(*choices: object) -> Rule:
    return " or ".join(map(repr, choices)), lambda x: isinstance(x, bool | str) and x in choices


_TOKEN = _integer(0)
_TOKENS = _list_of("token ids", _TOKEN[1])
_FRACTION = _real("in (0, 1]", lambda x: 0 < x <= 1)
_NOT_NEGATIVE = _real("a number from 0 to 1e30", lambda x: 0 <= x <= 1e30)
_FINITE = _real("a number from -1e30 to 1e30", lambda x: abs(x) <= 1e30)
_BIAS = _real("", lambda x: x <= 1e30)


def _is_word(x: Any) -> bool:
    return isinstance(x, list | tuple | range) and 0 < len(x) <= MAX_WORD and _TOKENS[1](x)


def _words(expected: str, holds: Callable[[Any], bool]) -> Rule:
    is_list, each = _list_of("", lambda word: isinstance(word, Sized)), _list_of(expected, holds)
    return each[0], lambda x: is_list[1](x) and sum(map(len, x)) <= MAX_ENTRIES and each[1](x)


def _copy_words(words: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(word if isinstance(word, str) else tuple(word) for word in words)


_COPIES: dict[str, Callable[[Any], Any]] = {
    "stop": tuple,
    "stop_token_ids": tuple,
    "stop_words": _copy_words,
    "bad_words": _copy_words,
    "logit_bias": dict,
}
_RULES: dict[str, Rule] = {
    "n": _integer(1, MAX_SAMPLES),
    "temperature": _NOT_NEGATIVE,
    "top_k": _integer(-1),
    "top_p": _FRACTION,
    "min_p": _real("in [0, 1]", lambda x: 0 <= x <= 1),
    "top_p_decay": _FRACTION,
    "top_p_min": _FRACTION,
    "top_p_reset_id": _optional(_TOKEN),
    "seed": _optional(_integer(-(2**63), 2**64 - 1)),
    "max_tokens": _optional(_integer(1)),
    "min_tokens": _integer(0),
    "stop": _list_of(
        f"strings of 1 to {MAX_WORD} characters",
        lambda x: isinstance(x, str) and 0 < len(x) <= MAX_WORD,
        MAX_STOP_STRINGS,
    ),
    "stop_token_ids": _TOKENS,
    "stop_words": _words(f"lists of 1 to {MAX_WORD} token ids", _is_word),
    "ignore_eos": _one_of(True, False),
    "logit_bias": (
        "a dict from token ids to numbers up to 1e30",
        lambda x: isinstance(x, Mapping) and _TOKENS[1](list(x)) and all(map(_BIAS[1], x.values())),
    ),
    "repetition_penalty": _real("a number from 1e-30 to 1e30", lambda x: 1e-30 <= x <= 1e30),
    "presence_penalty": _FINITE,
    "frequency_penalty": _FINITE,
    "bad_words": _words(
        f"lists of token ids or strings of 1 to {MAX_WORD} characters",
        lambda x: len(x) <= MAX_WORD and bool(x.strip()) if isinstance(x, str) else _is_word(x),
    ),
    "no_repeat_ngram_size": _integer(0, MAX_NGRAM),
    "logprobs": _optional(_integer(0)),
    "logprobs_mode": _one_of("raw_logprobs", "processed_logprobs"),
    "num_beams": _integer(1),
    "length_penalty": _real("a number from -8 to 8", lambda x: abs(x) <= 8),
    "beam_search_diversity_rate": _NOT_NEGATIVE,
    "early_stopping": _one_of(True, False, "never"),
    "posterior_threshold": _FRACTION,
    "posterior_alpha": _optional(_FRACTION),
}
