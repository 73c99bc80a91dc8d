"""Text to tokens and back, and the model's chat template."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jax_spec.models.checkpoint import read_json, read_tokenizer

Messages = Sequence[Mapping[str, Any]]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Tokenizer:
    """The tokenizer and the chat template in a model's folder."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = read_tokenizer(folder)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        settings = read_json(folder / "special_tokens_map.json") | read_json(
            folder / "tokenizer_config.json"
        )
        self._special = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, dict | str)
        }
        template = settings.get("chat_template") or read_json(folder / "chat_template.json").get(
            "chat_template"
        )
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        file = folder / "chat_template.jinja"
        self.chat_template: str | None = file.read_text("utf-8-sig") if file.is_file() else template

    @property
    def end_ids(self) -> tuple[int, ...]:
        """The end token that its settings name, if any."""
        token = self._tokenizer.token_to_id(self._special.get("eos_token", ""))
        return () if token is None else (token,)

    @property
    def vocabulary(self) -> dict[str, int]:
        """Each token's id."""
        return self._tokenizer.get_vocab()

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """With whatever the tokenizer adds around a text, such as BOS, unless told otherwise."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode at character {error.start}") from None
        return self._tokenizer.encode(text, add_special_tokens=special_tokens).ids

    def decode(self, tokens: Sequence[int]) -> str:
        """The text, without special tokens."""
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def spellings(self, word: str) -> list[list[int]]:
        """A word's tokens at the start of a text, and after a space."""
        bare, spaced = (
            self.encode(space + word.lstrip(), special_tokens=False) for space in ("", " ")
        )
        return [bare] if bare == spaced else [bare, spaced]

    def render(self, messages: Messages) -> str:
        """The conversation as the model was trained to see it, up to the assistant's turn."""
        if self.chat_template is None:
            raise ValueError("this model has no chat template: give the prompt as raw text")
        for message in messages:
            if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
                raise ValueError(f"each message must be a dict with a role, not {message!r:.80}")
            if not isinstance(message.get("content"), str) and "tool_calls" not in message:
                raise ValueError(
                    f"each message's content must be text, not {message.get('content')!r:.80}"
                )
        try:
            return self._template.render(
                self._special, messages=messages, add_generation_prompt=True, tools=None
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise ValueError(f"the chat template failed on these messages: {error!r}") from None

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        # A sandbox with no loader: a template can reach neither Python nor files.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        helpers = {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.datetime.now().strftime(form),
        }
        return sandbox.from_string(self.chat_template or "", globals=helpers)
