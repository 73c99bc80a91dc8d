"""Reads a file of prompts, a line at a time: JSONL, or plain text with one prompt per line."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax_spec.commands.common import SAMPLING_FIELDS

MAX_LINE = 16 << 20  # characters


@dataclass(frozen=True)
class Line:
    number: int
    record: dict[str, Any]

    @property
    def prompt(self) -> Any:
        return self.record["prompt"] if "prompt" in self.record else self.record["messages"]

    @property
    def settings(self) -> dict[str, Any]:
        """A null leaves the default, as tables write it for a column that a row does not use."""
        return {
            key: value
            for key, value in self.record.items()
            if key in SAMPLING_FIELDS and value is not None
        }


@contextlib.contextmanager
def naming(path: Path, number: int) -> Iterator[None]:
    """Say which line a `ValueError` is about."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}, line {number}: {error}") from None


def _record(text: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at column {error.colno}"
        raise ValueError(f"not JSON ({problem}): each line must be one whole object") from None
    if not isinstance(record, dict):
        raise ValueError("each line must be one JSON object")
    record = {
        key: value
        for key, value in record.items()
        if value is not None or key not in ("prompt", "messages")
    }
    if ("prompt" in record) == ("messages" in record):
        raise ValueError("it needs either a `prompt` or a `messages` key")
    if not isinstance(record.get("messages", []), list):
        raise ValueError("`messages` must be a list")
    return record


def read(path: Path) -> Iterator[Line]:
    """Blank lines are skipped. It is JSONL if its name says so, or if it starts with a brace."""
    if not path.is_file():
        raise ValueError(f"{path} must be a regular file, since it is read more than once")
    is_json, line = path.suffix.lower() in (".jsonl", ".json", ".ndjson"), None
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            with naming(path, number):
                if len(text) > MAX_LINE:
                    raise ValueError(f"it is longer than {MAX_LINE} characters")
                if "\0" in text or text != text.encode(errors="replace").decode():
                    raise ValueError("it is not UTF-8: save the file as UTF-8")
                if not text.strip():
                    continue
                is_json |= line is None and text.lstrip().startswith("{")
                line = Line(
                    number, _record(text) if is_json else {"prompt": text.removesuffix("\n")}
                )
            yield line
    if line is None:
        raise ValueError(f"{path} holds no prompts")
