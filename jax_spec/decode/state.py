"""The decode layer's state for a fixed number of slots, and how requests enter it."""

import enum
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from jax_spec.decode.params import SamplingParams
from jax_spec.decode.settings import Limits, Requests, Settings, prepare
from jax_spec.pytree import only, put, pytree, static, take


class Status(enum.IntEnum):
    """What a slot is doing, or why it stopped."""

    IDLE = 0
    RUNNING = 1
    END_ID = 2
    STOP_WORD = 3
    LENGTH = 4
    ALL_BANNED = 5
    NOT_A_NUMBER = 6

    @property
    def error(self) -> str | None:
        """What went wrong and what to change, if this is a failure."""
        return {
            Status.ALL_BANNED: "every token is banned: relax bad_words, logit_bias, min_tokens, "
            "no_repeat_ngram_size or the processor",
            Status.NOT_A_NUMBER: "the logits hold NaN or +inf: check the weights and the dtype",
        }.get(self)


@pytree
class Processor:
    """The user's own edit of one request's logits: two pure functions and their start state.

    `process(state, logits)` returns new logits, after the built-in penalties and bans.
    `advance(state, token)` returns the next state, and sees only tokens that were really emitted.
    """

    state: Any
    process: Callable[[Any, Float32[Array, " vocab"]], Float32[Array, " vocab"]] = static()
    advance: Callable[[Any, Int32[Array, ""]], Any] = static()


@pytree
class State:
    """Everything is indexed by slot, and positions count from the start of the prompt."""

    limits: Limits = static()
    settings: Settings
    ids: Int32[Array, "slots max_len"]
    lengths: Int32[Array, " slots"]
    prompt_lengths: Int32[Array, " slots"]
    status: Int32[Array, " slots"]
    top_p: Float32[Array, " slots"]  # after its decay
    tiled_log_probs: Float32[Array, "max_len slots"]  # the working layout
    log_probs: Float32[Array, "slots max_len"]
    cum_log_probs: Float32[Array, " slots"]
    processor: Processor | None
    processor_state: Any

    def running(self, slots: Int32[Array, "..."]) -> Int32[Array, "..."]:
        """The given slots, with -1 in place of those that hold no running request."""
        exists = (slots >= 0) & (slots < len(self.status))
        return only(exists & (take(self.status, slots) == Status.RUNNING), slots)

    @property
    def generated(self) -> Int32[Array, " slots"]:
        """The length of each slot's output."""
        return self.lengths - self.prompt_lengths

    @property
    def remaining(self) -> Int32[Array, " slots"]:
        """How many more tokens each request may emit."""
        return jnp.minimum(
            self.settings.max_tokens - self.generated, self.limits.max_len - self.lengths
        )

    def read(
        self, slots: Int32[Array, "..."], positions: Int32[Array, "..."]
    ) -> Int32[Array, "..."]:
        """The tokens at these positions, and -1 outside the text."""
        tokens = self.ids.at[slots, positions].get(mode="clip", wrap_negative_indices=False)
        return only((positions >= 0) & (positions < take(self.lengths, slots)), tokens)

    def recent(self, slots: Int32[Array, " n"], count: int) -> Int32[Array, "n count"]:
        """Each text's last tokens, padded on the left with -1."""
        return self.read(slots[:, None], take(self.lengths, slots)[:, None] + jnp.arange(-count, 0))


def _repeated(one: Any, count: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.repeat(jnp.asarray(leaf)[None], count, 0), one)


def init(slots: int, limits: Limits, processor: Processor | None = None) -> State:
    """A state with every slot idle."""
    blank = prepare(limits, [[]], SamplingParams(seed=0)).settings
    return State(
        limits=limits,
        settings=jax.tree.map(lambda leaf: jnp.repeat(leaf, slots, 0), blank),
        ids=jnp.zeros((slots, limits.max_len), jnp.int32),
        lengths=jnp.zeros(slots, jnp.int32),
        prompt_lengths=jnp.zeros(slots, jnp.int32),
        status=jnp.zeros(slots, jnp.int32),
        top_p=jnp.ones(slots, jnp.float32),
        tiled_log_probs=jnp.zeros((limits.max_len, slots), jnp.float32),
        log_probs=jnp.zeros((slots, limits.max_len), jnp.float32),
        cum_log_probs=jnp.zeros(slots, jnp.float32),
        processor=jax.tree.map(jnp.array, processor),
        processor_state=processor and _repeated(processor.state, slots),
    )


def start_state(processor: Processor | None, given: Any) -> Any:
    """On the host: a request's `processor_state` in the processor's own shapes and dtypes."""
    if given is None:
        return processor and jax.tree.map(
            lambda leaf: np.asarray(jnp.asarray(leaf)), processor.state
        )
    if processor is None:
        raise ValueError("processor_state was given, but there is no processor")
    try:
        like = start_state(processor, None)
        return jax.tree.map(
            lambda own, leaf: np.asarray(leaf, own.dtype).reshape(own.shape), like, given
        )
    except (ValueError, TypeError) as error:
        raise ValueError(f"processor_state does not match the processor's own: {error}") from None


def write(state: State, slots: Int32[Array, "..."], **rows: Any) -> State:
    """Set the named fields at the given slots."""
    return replace(
        state, **{name: put(getattr(state, name), slots, new) for name, new in rows.items()}
    )


def setup(state: State, slots: Int32[Array, " n"], requests: Requests) -> State:
    """Put new requests into slots. Nothing of their earlier tenants remains."""
    slots, start = jnp.asarray(slots), requests.processor_state
    if start is not None and state.processor is None:
        raise ValueError("processor_state was given, but there is no processor")
    if start is None and state.processor:
        start = _repeated(state.processor.state, len(slots))
    padding = state.limits.max_len - requests.prompts.shape[1]
    has_room = requests.lengths < state.limits.max_len
    return write(
        state,
        slots,
        settings=requests.settings,
        ids=jnp.pad(requests.prompts, [(0, 0), (0, padding)], constant_values=-1),
        lengths=requests.lengths,
        prompt_lengths=requests.lengths,
        status=jnp.where(has_room, jnp.int32(Status.RUNNING), jnp.int32(Status.LENGTH)),
        top_p=requests.settings.top_p,
        log_probs=0.0,
        cum_log_probs=0.0,
        processor_state=start,
    )
