"""Finding a model's files, on the hub or in a folder, and reading tensors from them."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from huggingface_hub import errors
from safetensors import SafetensorError, safe_open

from jax_spec.models.config import Config

SETTINGS = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.*",
]
WEIGHTS = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]
# What recent versions of transformers call the published tensors.
_GRANITE_NAMES = {
    "router.weight": "router.layer.weight",
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
}
INDEX = "model.safetensors.index.json"
_FILE_NAME = re.compile(r"\w[\w .+-]*")  # neither a path nor, to the hub, a pattern
_DTYPES = {
    "BF16": jnp.bfloat16,
    "F16": jnp.float16,
    "F32": jnp.float32,
    "F64": np.float64,
    "I64": np.int64,
    "I32": np.int32,
    "BOOL": np.bool_,
}


def locate(model: str | os.PathLike[str], patterns: list[str]) -> Path:
    """The folder of that name, or else the hub's model, with the matching files downloaded."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    try:
        return Path(huggingface_hub.snapshot_download(os.fspath(model), allow_patterns=patterns))
    except (
        errors.HFValidationError,
        errors.HfHubHTTPError,
        errors.LocalEntryNotFoundError,
    ) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(
            f"{os.fspath(model)!r} is not a folder, nor a model that the hub gives us: {reason}"
        ) from error


def read_json(path: Path, required: bool = False) -> dict[str, Any]:
    """A missing file reads as empty, unless it is required."""
    if not path.is_file():
        if required:
            raise ValueError(f"{path.parent} has no {path.name}")
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is damaged: it must hold a JSON object")
    return content


def read_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"{folder / 'tokenizer.json'} is missing or damaged: {error}") from None


def shard_names(index: Path) -> list[str]:
    if not isinstance(shards := read_json(index).get("weight_map"), dict):
        raise ValueError(f"{index} is damaged: it has no weight_map")
    names = sorted(set(map(str, shards.values())))
    if outside := [name for name in names if not _FILE_NAME.fullmatch(name)]:
        raise ValueError(f"{index} names what may lie outside its folder: {outside[0]!r}")
    return names


class Safetensors(Mapping[str, Any]):
    """Tensors by name, each read when it is asked for, so that loading holds few at a time."""

    def __init__(self, files: list[Path]) -> None:
        self.headers: dict[str, jax.ShapeDtypeStruct] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        for path in files:
            try:
                with safe_open(path, "numpy") as file:
                    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                raise ValueError(f"{path} is missing or damaged: {error}") from None
            for name, tensor in slices.items():
                if tensor.get_dtype() not in _DTYPES:
                    raise ValueError(
                        f"{name} is {tensor.get_dtype()}: quantised checkpoints are not supported"
                    )
                self.headers[name] = jax.ShapeDtypeStruct(
                    tuple(tensor.get_shape()), _DTYPES[tensor.get_dtype()]
                )
                self._places[name] = path, name

    @classmethod
    def in_folder(cls, folder: Path) -> "Safetensors":
        if (folder / WEIGHTS[0]).exists():
            return cls([folder / WEIGHTS[0]])
        if not (folder / INDEX).exists():
            raise ValueError(f"{folder} has no {WEIGHTS[0]}, nor a {INDEX} that lists shards")
        return cls([folder / name for name in shard_names(folder / INDEX)])

    def __getitem__(self, name: str) -> np.ndarray:
        # Opened anew each time: pages of an open mapping would count as our memory.
        path, stored_name = self._places[name]
        with safe_open(path, "numpy") as file:
            return file.get_tensor(stored_name)

    def rename(self, old: str, new: str) -> None:
        self.headers[new], self._places[new] = self.headers.pop(old), self._places.pop(old)

    def __iter__(self) -> Iterator[str]:
        return iter(self.headers)

    def __len__(self) -> int:
        return len(self.headers)


def read_config(model: str | os.PathLike[str]) -> tuple[Path, Config]:
    """Fetches no weights, so that an unsupported model is refused before a long download."""
    folder = locate(model, SETTINGS)
    return folder, Config.read(read_json(folder / "config.json", required=True))


def read_params(model: str | os.PathLike[str], config: Config) -> Safetensors:
    """The weights under their checkpoint names, downloaded if need be and read on demand."""
    params = Safetensors.in_folder(locate(model, WEIGHTS))
    # Some checkpoints also store what follows from the config.
    for name in list(params):
        if name.endswith("rotary_emb.inv_freq") or (
            name == "lm_head.weight" and config.tied_embedding
        ):
            del params.headers[name]
        layer, _, rest = name.partition(".block_sparse_moe.")
        if config.family == "granitemoe" and rest in _GRANITE_NAMES:
            params.rename(name, f"{layer}.block_sparse_moe.{_GRANITE_NAMES[rest]}")
    return params


def fingerprint(model: str | os.PathLike[str]) -> str:
    """Tells versions of a model apart, by a thousand samples of each of its weight files."""
    digest = hashlib.blake2b(digest_size=16)
    for path in sorted(locate(model, WEIGHTS).glob("model*.safetensors")):
        with path.open("rb") as file:
            for offset in np.linspace(0, path.stat().st_size, 1000, dtype=int):
                digest.update(os.pread(file.fileno(), 256, offset))
    return digest.hexdigest()
