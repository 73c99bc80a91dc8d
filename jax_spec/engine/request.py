"""A prompt on its way through the Engine: its jobs, and the completions that they fill."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from jax_spec.decode import SamplingParams, Status
from jax_spec.decode.beams import Hypotheses
from jax_spec.engine.outputs import Completion, FinishReason
from jax_spec.engine.scheduler import Job, Kind
from jax_spec.engine.text import GrowingText

Decode = Callable[[Sequence[int]], str]


class Request:
    """The handle that `Engine.add` returns. Its `n` completions fill in as the Engine steps."""

    def __init__(
        self, kind: Kind, prompt: list[int], params: SamplingParams, max_len: int, decode: Decode
    ) -> None:
        self.params, self.replica = params, 0
        self.reported = False  # `Engine.step` is to return it when it ends
        self.completions = [Completion(prompt) for _ in range(params.n)]
        self.samples = [
            Sample(self, i, completion, decode) for i, completion in enumerate(self.completions)
        ]
        max_length = (
            len(prompt)
            if kind is Kind.SCORE
            else min(len(prompt) + (params.max_tokens or max_len), max_len)
        )
        owners = self.samples[:1] if kind is Kind.BEAMS else self.samples
        self.jobs = [
            Job(kind, list(prompt), max_length, params.num_beams, owner) for owner in owners
        ]

    @property
    def done(self) -> bool:
        """Whether every completion has a finish reason."""
        return all(completion.finish_reason for completion in self.completions)

    def end(self, reason: FinishReason, error: str | None = None) -> None:
        """Close whatever is still open."""
        for sample in self.samples:
            if not sample.completion.finish_reason:
                sample.close(reason, error)

    def take_hypotheses(self, found: Hypotheses, steps: int) -> None:
        """Fill the completions with the best beams of a search that has ended."""
        for rank, sample in enumerate(self.samples):
            if found.scores[rank] > -np.inf:
                output = slice(len(sample.completion.prompt_token_ids), found.lengths[rank])
                sample.extend(
                    found.ids[rank, output].tolist(),
                    found.log_probs[rank, output].tolist(),
                    Status(int(found.status[rank])),
                )
                sample.completion.score, sample.completion.steps = float(found.scores[rank]), steps
        self.end("error", "beam search found fewer than n sequences: relax the bans")


@dataclass(eq=False)
class Sample:
    """Fills one completion."""

    request: Request
    index: int
    completion: Completion
    decode: Decode
    text: GrowingText = field(init=False)

    def __post_init__(self) -> None:
        params = self.request.params
        self.text = GrowingText(
            self.decode, self.completion.prompt_token_ids, params.stop, params.min_tokens
        )

    def extend(
        self,
        tokens: list[int],
        log_probs: list[float],
        status: Status,
        top: Sequence[dict[int, float]] = (),
    ) -> None:
        """Add one step's tokens, up to the one that completes a stop string."""
        spoken = tokens[:-1] if status is Status.END_ID else tokens
        kept = self.text.extend(spoken)
        kept = kept if self.text.stopped else len(tokens)
        completion = self.completion
        completion.token_ids += tokens[:kept]
        completion.logprobs += log_probs[:kept]
        completion.top_logprobs += top[:kept]
        completion.steps += kept > 0
        if self.text.stopped or status in (Status.END_ID, Status.STOP_WORD):
            self.close("stop")
        elif status is not Status.RUNNING:
            self.close("error" if status.error else "length", status.error)

    def close(self, reason: FinishReason, error: str | None = None) -> None:
        self.text.finish()
        self.completion.text = self.text.text
        self.completion.finish_reason, self.completion.error = reason, error
