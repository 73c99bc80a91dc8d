"""Requests in, text out."""

import os
import random
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jax_spec import balance, decode
from jax_spec.decode import SamplingParams
from jax_spec.decode.params import is_integer
from jax_spec.engine import capacity
from jax_spec.engine.assembly import assemble
from jax_spec.engine.core import Stats
from jax_spec.engine.options import Options
from jax_spec.engine.outputs import Completion, GenerationError, Piece
from jax_spec.engine.programs import MOST_STEPS
from jax_spec.engine.prompts import Prompt, encode, spell_out
from jax_spec.engine.request import Request
from jax_spec.engine.scheduler import Kind
from jax_spec.engine.tokenizer import Tokenizer
from jax_spec.models import Config, Decoder, Params, checkpoint, tensors
from jax_spec.models.config import token_ids


class Engine:
    """Generates with continuous batching, a prefix cache and speculation. Threads may share one."""

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **options: Any) -> "Engine":
        """Load a hub model or a folder. The keywords are the fields of `Options`."""
        Options(**options)  # a bad one is refused before the download
        folder, config = checkpoint.read_config(model)
        tokenizer = Tokenizer(folder)
        generation = checkpoint.read_json(folder / "generation_config.json")
        end_ids = {*config.end_ids, *token_ids(generation.get("eos_token_id")), *tokenizer.end_ids}
        config = replace(config, end_ids=tuple(sorted(end_ids)))
        engine = cls(config, checkpoint.read_params(model, config), tokenizer=tokenizer, **options)
        engine.generation_config = generation
        return engine

    def __init__(
        self, config: Config, params: Params, *, tokenizer: Tokenizer | None = None, **options: Any
    ) -> None:
        """Build from live weights, which are copied. The keywords are the fields of `Options`."""
        self.options = Options(**options)
        self.config = replace(config, dtype=self.options.dtype_name or config.dtype)
        self.max_len = self.options.max_len or config.max_positions
        self.tokenizer, self.generation_config = tokenizer, dict[str, Any]()
        self._core = assemble(self.config, params, tokenizer, self.options)
        self._lock = threading.RLock()
        entropy = np.random.SeedSequence(
            self.options.seed and self.options.seed % 2**64
        ).generate_state(4)
        self._seeds = random.Random(self._core.runner.devices.agree(entropy).tobytes())
        # A stream should hear from the device every few hundredths of a second.
        steps = 2**31 // capacity.active_bytes(self.config)
        self._steps_per_piece = int(np.clip(steps, 1, MOST_STEPS))

    def generate(
        self,
        prompts: Iterable[Prompt] | str,
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Completion]:
        """`n` completions per prompt, in order. A prompt is text, token ids or chat messages."""
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(f"got {len(prompts)} prompts and {len(each)} SamplingParams")
        return self._complete(self._requests(prompts, each))

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Iterator[Piece]:
        """One completion, piece by piece. Closing the iterator cancels it."""
        [request] = self._requests([prompt], [params])
        if request.params.n > 1 or request.params.num_beams > 1:
            raise ValueError("a stream is one sampled completion: n and num_beams must be 1")
        return self._pieces(request)

    def score(
        self,
        token_ids: Iterable[Prompt],
        *,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        logprobs_mode: Any = "raw_logprobs",
    ) -> list[list[float]]:
        """The log-prob of each token after the first, as `generate` would report it."""
        params = SamplingParams(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            logprobs_mode=logprobs_mode,
            seed=0,
        )
        texts = [token_ids] if isinstance(token_ids, str) else list(token_ids)
        return [
            done.logprobs
            for done in self._complete(self._requests(texts, [params] * len(texts), Kind.SCORE))
        ]

    def check(self, prompt: Prompt, params: SamplingParams | None = None) -> None:
        """Raise the `ValueError` that this request would, without running it."""
        self._requests([prompt], [params])

    def add(self, prompt: Prompt, params: SamplingParams | None = None) -> Request:
        """Queue a request for `step` to work on."""
        [request] = self._requests([prompt], [params])
        request.reported = True
        self._submit([request])
        return request

    def step(self, passes: int = 1) -> list[Request]:
        """Run some passes, and return the added requests that have ended since the last call.

        Up to 8 `passes` share one dispatch. Prompts and ended requests may cut them short.
        """
        if not (is_integer(passes) and 1 <= passes <= MOST_STEPS):
            raise ValueError(f"passes must be an integer from 1 to {MOST_STEPS}, not {passes!r}")
        with self._lock:
            self._core.step(passes)
            ended, self._core.ended = self._core.ended, []
            return ended

    def cancel(self, request: Request) -> None:
        """End a request where it is, with the finish reason "cancelled"."""
        with self._lock:
            self._core.cancel(request)

    @property
    def busy(self) -> bool:
        """Whether `step` has work to do, or requests to return."""
        return self._core.busy or bool(self._core.ended)

    @property
    def stats(self) -> Stats:
        """Counts of cached tokens, preemptions, drafts and expert choices so far."""
        return self._core.stats

    @property
    def model(self) -> Decoder:
        """The weights in use, as the kernels want them."""
        return self._core.runner.weights.model

    @property
    def params(self) -> dict[str, jax.Array]:
        """A copy of the weights, under the checkpoint's names and in its shapes."""
        with self._lock:
            return self._core.runner.devices.params(self.config, self.model)

    @property
    def placement(self) -> balance.Placement | None:
        """On a mesh with an expert axis: where each layer's experts are now."""
        return self._core.rebalancer.placement if self._core.rebalancer else None

    @property
    def balancedness(self) -> balance.Balancedness | None:
        """On a mesh with an expert axis: how evenly they spread the recent load."""
        return self._core.rebalancer.balancedness if self._core.rebalancer else None

    def update_weights(self, params: Params) -> None:
        """Copy in new weights. Requests that have started first finish on the old ones."""
        tensors.check_params(tensors.all_shapes(tensors.decoder_parts(self.config)), params)
        with self._lock:
            core, runner = self._core, self._core.runner
            while any(job.started for job in core.jobs):
                core.step(MOST_STEPS, only_started=True)
            model = runner.devices.build(self.config, params, self.max_len, self.placement)
            for scheduler in core.schedulers:
                scheduler.pool.forget()
            runner.weights = replace(runner.weights, model=jax.block_until_ready(model))

    def sleep(self) -> None:
        """Free the cache, for a trainer on the same device. The next request wakes the Engine."""
        with self._lock:
            if self._core.busy:
                raise RuntimeError(
                    "the Engine cannot sleep while it has requests: finish or cancel them"
                )
            self._core.abort("asleep")

    def wake(self) -> None:
        """Allocate the cache now. Nothing is compiled again."""
        with self._lock:
            jax.block_until_ready(self._core.runner.state)

    def encode(self, prompt: Prompt) -> list[int]:
        """The token ids that the model sees for a prompt."""
        return encode(prompt, self.tokenizer, self.max_len)

    def _requests(
        self,
        prompts: Sequence[Prompt],
        each: Sequence[SamplingParams | None],
        kind: Kind = Kind.SAMPLE,
    ) -> list[Request]:
        """Check them all before any is queued."""
        requests = []
        for index, (prompt, params) in enumerate(zip(prompts, each, strict=True)):
            try:
                requests.append(
                    self._request(self.encode(prompt), params or SamplingParams(), kind)
                )
            except ValueError as error:
                raise ValueError(
                    f"prompt {index}: {error}" if len(prompts) > 1 else str(error)
                ) from None
        return requests

    def _request(self, tokens: list[int], params: SamplingParams, kind: Kind) -> Request:
        runner = self._core.runner
        if not isinstance(params, SamplingParams):
            raise ValueError(f"params must be SamplingParams, not {type(params).__name__}")
        if len(tokens) >= self.max_len + (kind is Kind.SCORE):
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, and max_len, "
                f"which counts the output too, is {self.max_len}"
            )
        params = spell_out(params, self.tokenizer, runner.shape.limits.bad_words)
        decode.settings.check(runner.shape.limits, tokens, params, self.config.end_ids)
        start = decode.state.start_state(self.options.processor, params.processor_state)
        params = replace(params, processor_state=start)
        kind = Kind.BEAMS if params.num_beams > 1 else kind
        request = Request(
            kind,
            tokens,
            params,
            self.max_len,
            self.tokenizer.decode if self.tokenizer else lambda _: "",
        )
        self._core.schedulers[0].check(request.jobs[0])
        return request

    def _submit(self, requests: list[Request]) -> list[Request]:
        with self._lock:
            for request in requests:
                if request.params.seed is None:
                    request.params = replace(request.params, seed=self._seeds.getrandbits(64))
                self._core.add(request)
        return requests

    def _complete(self, requests: list[Request]) -> list[Completion]:
        try:
            for request in self._submit(requests):
                while not request.done:
                    with self._lock:
                        self._core.step(MOST_STEPS)
        finally:
            for request in requests:
                self.cancel(request)
        completions = [completion for request in requests for completion in request.completions]
        if any(completion.error for completion in completions):
            raise GenerationError(completions)
        return completions

    def _pieces(self, request: Request) -> Iterator[Piece]:
        [sample], tokens, characters, reason = request.samples, 0, 0, None
        out = sample.completion
        self._submit([request])
        try:
            while not reason:
                with self._lock:
                    while len(out.token_ids) == tokens and not request.done:
                        self._core.step(self._steps_per_piece)
                    reason = out.finish_reason
                    end = None if reason else sample.text.settle()
                    text = sample.text.text[characters:end]
                    piece = Piece(
                        text, out.token_ids[tokens:], out.logprobs[tokens:], out.steps, reason
                    )
                tokens, characters = tokens + len(piece.token_ids), characters + len(text)
                yield piece
            if out.error:
                raise GenerationError([out])
        finally:
            self.cancel(request)
