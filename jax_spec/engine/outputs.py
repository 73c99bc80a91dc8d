"""What the Engine hands back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass
class Completion:
    """One answer to a prompt."""

    prompt_token_ids: list[int]
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # a stop token stays here, and out of `text`
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # if asked for
    finish_reason: FinishReason | None = None  # None while it runs
    steps: int = 0  # the target's passes that produced tokens
    score: float | None = None  # what beam search ranked it by
    error: str | None = None

    @property
    def cumulative_logprob(self) -> float:
        """The sum of `logprobs`."""
        return sum(self.logprobs)


@dataclass(frozen=True)
class Piece:
    """What is new in a stream. The text may lag behind the tokens, and catches up by the end."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    steps: int  # so far
    finish_reason: FinishReason | None


class GenerationError(RuntimeError):
    """Some requests failed. The others ran to their end, and `completions` holds them all."""

    def __init__(self, completions: list[Completion]) -> None:
        failed = [(i, completion) for i, completion in enumerate(completions) if completion.error]
        index, first = failed[0]
        super().__init__(
            f"{len(failed)} of {len(completions)} completions failed. "
            f"Number {index}, after {len(first.token_ids)} tokens: {first.error}"
        )
        self.completions = completions
