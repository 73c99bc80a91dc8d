"""Requests in, text out."""

import os
import random
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_spec import decode, drafters, speculate
from jax_spec.decode import SamplingParams
from jax_spec.decode.params import is_integer
from jax_spec.drafters import Drafter, Lookup, NoDraft
from jax_spec.engine import capacity, costs
from jax_spec.engine.blocks import BlockPool
from jax_spec.engine.core import Core, Stats
from jax_spec.engine.outputs import Completion, GenerationError, Piece
from jax_spec.engine.programs import MOST_STEPS, Weights
from jax_spec.engine.request import Request
from jax_spec.engine.runner import Runner, Shape
from jax_spec.engine.scheduler import Kind, Scheduler, blocks_for
from jax_spec.engine.tokenizer import Messages, Tokenizer
from jax_spec.models import Config, Decoder, Params, checkpoint
from jax_spec.models.config import DTYPES, token_ids
from jax_spec.verify import RULES, Rule

Prompt = str | Sequence[int] | Messages

DEFAULT_TREE_SIZE = 24
MAX_CHARACTERS_PER_TOKEN = 128  # a longer text is refused before it is tokenised


def _check_size(name: str, value: int | None, low: int, high: int) -> None:
    if value is not None and not (is_integer(value) and low <= value <= high):
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")


def _dtype_name(dtype: DTypeLike) -> str:
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {name!r}")
    return name


class Engine:
    """Generates with continuous batching, a prefix cache and speculation. Threads may share one."""

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **options: Any) -> "Engine":
        """Load a hub model or a folder. The options are those of `Engine(...)`."""
        folder, config = checkpoint.read_config(model)
        tokenizer, generation = (
            Tokenizer(folder),
            checkpoint.read_json(folder / "generation_config.json"),
        )
        end_ids = {*config.end_ids, *token_ids(generation.get("eos_token_id")), *tokenizer.end_ids}
        config = replace(config, end_ids=tuple(sorted(end_ids)))
        engine = cls(config, checkpoint.read_params(model, config), tokenizer=tokenizer, **options)
        engine.generation_config = generation
        return engine

    def __init__(
        self,
        config: Config,
        params: Params,
        *,
        tokenizer: Tokenizer | None = None,
        draft: str | os.PathLike[str] | Drafter | None = "lookup",
        draft_options: Mapping[str, Any] | None = None,
        dtype: DTypeLike | None = None,
        max_len: int | None = None,
        tree_size: int | None = None,
        verify: str | Rule = "walk",
        seed: int | None = None,
        processor: decode.Processor | None = None,
        slots: int = 64,
        token_budget: int = 256,
        cache_bytes: int | None = None,
        prefix_caching: bool = True,
        limits: Mapping[str, int] | None = None,
    ) -> None:
        """Build from live weights, which are copied. docs/engine.md explains each option."""
        _check_size("max_len", max_len, 2, config.max_positions)
        _check_size("tree_size", tree_size, 1, 256)
        _check_size("slots", slots, 1, 4096)
        _check_size("token_budget", token_budget, 1, 65536)
        _check_size("cache_bytes", cache_bytes, 1, 2**62)
        _check_size("seed", seed, -(2**63), 2**64 - 1)
        if not isinstance(rule := RULES.get(verify) if isinstance(verify, str) else verify, Rule):
            raise ValueError(f"verify must be one of {', '.join(RULES)} or a Rule, not {verify!r}")
        self.config = config = replace(config, dtype=_dtype_name(dtype or config.dtype))
        self.max_len = max_len or config.max_positions
        self.tokenizer, self.generation_config = tokenizer, dict[str, Any]()

        drafter = self._drafter(draft, draft_options or {})
        if choices := getattr(drafter, "choices", None):
            tree_size = tree_size or len(choices.nodes)
        pinned = tree_size is not None or rule.reweigh is not None
        tree_size = (tree_size or DEFAULT_TREE_SIZE) if drafter.max_depth else 1
        slots, spare = min(slots, token_budget), max(tree_size, drafter.lookahead)
        table_width, per_block = (
            blocks_for(self.max_len + spare),
            capacity.block_bytes(config, drafter, rule),
        )
        blocks = capacity.cache_blocks(
            capacity.model_bytes(config), per_block, slots * table_width, cache_bytes
        )
        sizes = decode.Limits(vocab_size=config.vocab_size, max_len=self.max_len, **limits or {})
        shape = Shape(
            slots=slots,
            limits=sizes,
            tree_size=tree_size,
            rule=rule,
            blocks=blocks,
            token_budget=token_budget,
        )

        model = Decoder.build(config, params, self.max_len)
        prices = (
            speculate.Costs.flat()
            if pinned or tree_size == 1
            else costs.estimate(model, drafter, shape)
        )
        pool = BlockPool(blocks, capacity.IDLE_CACHE_BYTES // per_block)
        scheduler = Scheduler(
            pool, slots, table_width, token_budget, spare + 4 * MOST_STEPS, prefix_caching
        )
        self._core = Core(
            scheduler, Runner(shape, Weights(model, drafter, prices), processor), config.end_ids
        )
        self._seeds, self._lock = random.Random(seed and int(seed)), threading.RLock()
        # A stream should hear from the device every few hundredths of a second.
        self._steps_per_piece = int(np.clip(2**30 // capacity.model_bytes(config), 1, MOST_STEPS))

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
        texts = list(token_ids)
        return [
            done.logprobs
            for done in self._complete(self._requests(texts, [params] * len(texts), Kind.SCORE))
        ]

    def check(self, prompt: Prompt, params: SamplingParams | None = None) -> None:
        """Raise the `ValueError` that this request would, without running it."""
        self._requests([prompt], [params])

    def add(self, prompt: Prompt, params: SamplingParams | None = None) -> Request:
        """Queue a request for `step` to work on."""
        [request] = self._submit(self._requests([prompt], [params]))
        return request

    def step(self) -> list[Request]:
        """Run one pass, and return the requests that it finished."""
        with self._lock:
            return self._core.step(1)

    def cancel(self, request: Request) -> None:
        """End a request where it is, with the finish reason "cancelled"."""
        with self._lock:
            self._core.cancel(request)

    @property
    def busy(self) -> bool:
        return self._core.busy

    @property
    def stats(self) -> Stats:
        return self._core.stats

    @property
    def model(self) -> Decoder:
        """The weights in use, as the kernels want them."""
        return self._core.runner.weights.model

    @property
    def params(self) -> dict[str, jax.Array]:
        """A copy of the weights, under the checkpoint's names and in its shapes."""
        return self.model.params()

    def update_weights(self, params: Params) -> None:
        """Copy in new weights. Requests that have started first run to their end on the old ones."""
        with self._lock:
            runner, scheduler = self._core.runner, self._core.scheduler
            model = jax.block_until_ready(Decoder.build(self.config, params, self.max_len))
            while any(job.slots for job in self._core.jobs):
                self._core.step(MOST_STEPS, only_started=True)
            runner.weights = replace(runner.weights, model=model)
            scheduler.pool.forget()

    def sleep(self) -> None:
        """Free the cache, for a trainer on the same device. The next request wakes the Engine."""
        with self._lock:
            if self.busy:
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
        if isinstance(prompt, np.ndarray | jax.Array):
            prompt = prompt.tolist()
        if not isinstance(prompt, str | list | tuple | range):
            raise ValueError(
                f"a prompt is text, a list of token ids or a list of messages, not {prompt!r:.60}"
            )
        if len(prompt) == 0:
            raise ValueError("the prompt is empty")
        chat = isinstance(prompt[0], Mapping)
        if not (chat or isinstance(prompt, str)):
            return [int(token) if isinstance(token, np.integer) else token for token in prompt]  # type: ignore[misc]
        text = self._tokenizer_for("a text prompt").render(prompt) if chat else prompt  # type: ignore[arg-type]
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self.max_len:
            raise ValueError(
                f"the prompt has {len(text)} characters, too many for max_len {self.max_len}"
            )
        # A chat template writes its own BOS.
        return self._tokenizer_for("a text prompt").encode(text, special_tokens=not chat)  # type: ignore[arg-type]

    def _drafter(
        self, draft: str | os.PathLike[str] | Drafter | None, options: Mapping[str, Any]
    ) -> Drafter:
        if draft == "lookup":
            return Lookup(**options)
        if isinstance(draft, str | os.PathLike):
            vocabulary = self.tokenizer and self.tokenizer.vocabulary
            return drafters.load(
                draft, self.config, vocabulary=vocabulary, max_len=self.max_len, **options
            )
        if options or not (draft is None or hasattr(draft, "propose")):
            raise ValueError(
                f"draft must be 'lookup', a hub name or a folder, or without draft_options None or a Drafter, not {draft!r:.60}"
            )
        return draft or NoDraft()

    def _tokenizer_for(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{purpose} needs a tokenizer, and this Engine has none")
        return self.tokenizer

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
        if not tokens:
            raise ValueError("the prompt is empty")
        if len(tokens) >= self.max_len + (kind is Kind.SCORE):
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, and max_len, which counts the output too, is {self.max_len}"
            )
        if params.stop:
            self._tokenizer_for("stop")
        if any(isinstance(word, str) for word in params.bad_words):
            spell = self._tokenizer_for("bad_words given as text").spellings
            words = [
                ids
                for word in params.bad_words
                for ids in (spell(word) if isinstance(word, str) else [word])
            ]
            params = replace(params, bad_words=words)
        decode.settings.check(runner.shape.limits, tokens, params, self.config.end_ids)
        params = replace(
            params,
            processor_state=decode.state.start_state(runner.processor, params.processor_state),
        )
        kind = Kind.BEAMS if params.num_beams > 1 else kind
        request = Request(
            kind,
            tokens,
            params,
            self.max_len,
            self.tokenizer.decode if self.tokenizer else lambda _: "",
        )
        self._core.scheduler.check(request.jobs[0])
        return request

    def _submit(self, requests: list[Request]) -> list[Request]:
        with self._lock:
            for request in requests:
                if request.params.seed is None:
                    request.params = replace(request.params, seed=self._seeds.getrandbits(64))
                for job in request.jobs:
                    self._core.scheduler.add(job)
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
                    text = sample.text.text[characters : None if reason else sample.text.settled]
                    piece = Piece(
                        text, out.token_ids[tokens:], out.logprobs[tokens:], out.steps, reason
                    )
                tokens, characters = tokens + len(piece.token_ids), characters + len(text)
                yield piece
            if out.error:
                raise GenerationError([out])
        finally:
            self.cancel(request)
