"""What the commands share: loading with progress, and settings from flags, files and the model."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from rich import progress
from rich.console import Console

from jax_spec.decode import SamplingParams
from jax_spec.engine import Engine
from jax_spec.engine.prompts import Prompt
from jax_spec.models import checkpoint

SAMPLING_FIELDS = frozenset(field.name for field in fields(SamplingParams)) - {"processor_state"}
ENGINE_FLAGS = ("draft", "dtype", "max_len", "tree_size", "verify", "cache_bytes")

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def progress_bar() -> progress.Progress:
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    note = progress.TextColumn("{task.fields[note]}", markup=False)
    # Seldom redrawn, because the kernels want every core.
    return progress.Progress(
        "{task.description}", *columns, note, console=stderr, refresh_per_second=1
    )


def sampling_params(settings: Mapping[str, Any]) -> SamplingParams:
    """From JSON, where the keys of `logit_bias` can only be text."""
    if isinstance(bias := settings.get("logit_bias"), dict):
        settings = {
            **settings,
            "logit_bias": {int(k) if str(k).isdecimal() else k: v for k, v in bias.items()},
        }
    return SamplingParams(**settings)


@dataclass(frozen=True)
class Job:
    """What the flags ask for."""

    model: str
    raw: bool
    options: dict[str, Any]
    settings: dict[str, Any]

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> "Job":
        options = {name: flags[name] for name in ENGINE_FLAGS if name in flags}
        if str(options.get("draft")).lower() == "none":
            options["draft"] = None
        settings = {name: value for name, value in flags.items() if name in SAMPLING_FIELDS}
        sampling_params(settings)  # a bad value is refused before the download
        return cls(flags["model"], flags["raw"], options, settings)

    def load(self) -> Engine:
        checkpoint.read_config(self.model)
        folder = checkpoint.locate(self.model, checkpoint.WEIGHTS)  # with the hub's progress bars
        with stderr.status("Loading"):
            return Engine.from_pretrained(folder, keep_programs=True, **self.options)

    def params(self, engine: Engine, overrides: Mapping[str, Any] | None = None) -> SamplingParams:
        """A line's own settings, over the flags, over what the model recommends."""
        recommended, given = engine.generation_config, {**self.settings, **(overrides or {})}
        names = ["repetition_penalty", "no_repeat_ngram_size"]
        defaults: dict[str, Any] = {"temperature": 0}
        samples = recommended.get("do_sample") or given.keys() & {
            "temperature",
            "top_k",
            "top_p",
            "min_p",
        }
        if samples and given.get("num_beams", 1) == 1:
            names, defaults = [*names, "temperature", "top_k", "top_p", "min_p"], {}
        defaults |= {name: recommended[name] for name in names if recommended.get(name) is not None}
        return sampling_params(defaults | given)

    def prompt(self, engine: Engine, prompt: Prompt) -> Prompt:
        """Text becomes a user's message, unless it is raw or the model has no chat template."""
        if (
            self.raw
            or not isinstance(prompt, str)
            or not (engine.tokenizer and engine.tokenizer.chat_template)
        ):
            return prompt
        if not prompt.strip():
            raise ValueError("the prompt is empty")
        return [{"role": "user", "content": prompt}]
