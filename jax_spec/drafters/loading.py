"""Makes a drafter of a small model or a head, from a hub name or a folder."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jax_spec.drafters import layouts
from jax_spec.drafters.draft_model import DraftModel
from jax_spec.drafters.eagle import Eagle
from jax_spec.drafters.eagle_head import EagleHead
from jax_spec.drafters.lookup import Lookup
from jax_spec.drafters.medusa import Medusa
from jax_spec.drafters.neural import Neural
from jax_spec.models import Config, Decoder, checkpoint
from jax_spec.models.decoder import for_drafting
from jax_spec.models.pickled import read_pickled
from jax_spec.tree import Choices
from jax_spec.tree.tree import MAX_NODES

# In order of preference. Medusa's own files come first, since they may lie beside their model.
FILES = [
    "medusa_lm_head.safetensors",
    "medusa_lm_head.pt",
    checkpoint.WEIGHTS[0],
    checkpoint.INDEX,
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]


def _read_tensors(source: str | os.PathLike[str]) -> Mapping[str, Any]:
    """Downloads only the first of `FILES` that the source has."""
    for name in FILES:
        # With the config, since the hub's client warns of patterns that match nothing.
        if not (path := checkpoint.locate(source, [name, "config.json"]) / name).exists():
            continue
        shards = checkpoint.shard_names(path) if path.suffix == ".json" else [name]
        files = [checkpoint.locate(source, [shard]) / shard for shard in shards]
        if "safetensors" in name:
            return checkpoint.Safetensors(files)
        return {key: x for file in files for key, x in read_pickled(file).items()}
    raise ValueError(f"{os.fspath(source)} has none of {', '.join(FILES)}")


def _check_tokenizer(folder: Path, vocabulary: Mapping[str, int]) -> None:
    """Either side may have added tokens at the end, but no id may have two meanings."""
    own = checkpoint.read_tokenizer(folder).get_vocab()
    shorter, longer = sorted([own, dict(vocabulary)], key=len)
    if differing := [token for token, index in shorter.items() if longer.get(token) != index]:
        raise ValueError(
            "the draft model has another tokenizer than the target: "
            f"{len(differing)} tokens differ, such as {min(differing)!r}"
        )


def load(
    source: str | os.PathLike[str],
    target: Config,
    *,
    vocabulary: Mapping[str, int] | None = None,
    max_len: int | None = None,
    lookup: bool = True,
    levels: int = 8,
    width: int = 4,
    children: int = 8,
    choices: Iterable[Sequence[int]] | None = None,
) -> Neural:
    """The tensors tell which kind it is. `vocabulary` is that of the target's tokenizer.

    Trees grow for up to `levels` passes over `width` nodes with `children` candidates each, merged
    with `lookup`. Or `choices` gives them a fixed shape.
    """
    shape = None if choices is None else Choices.of(choices)
    if shape:
        lookup, levels, width, children = False, shape.depth, shape.width, max(shape.top_ks)
    if not all(type(size) is int and 1 <= size <= MAX_NODES for size in (levels, width, children)):
        raise ValueError(f"levels, width and children must be integers from 1 to {MAX_NODES}")
    options: dict[str, Any] = {
        "lookup": Lookup() if lookup else None,
        "choices": shape,
        "levels": levels,
        "width": width,
        "children": children,
    }
    positions = (max_len or target.max_positions) + levels  # past its own limit if need be

    folder = checkpoint.locate(source, checkpoint.SETTINGS)
    json, found = checkpoint.read_json(folder / "config.json", required=True), _read_tensors(source)
    if any(map(layouts.is_medusa, found)):
        inside_a_model = "model.norm.weight" in found
        own = {name: found[name] for name in found if not inside_a_model or layouts.is_medusa(name)}
        heads, ids = layouts.read_medusa(json, own, target)
        if shape and shape.depth > len(heads):
            raise ValueError(
                f"the choices are {shape.depth} deep, and there are {len(heads)} heads"
            )
        options["levels"] = min(levels, len(heads))
        return Medusa(
            heads=heads,
            token_ids=None if ids is None else jnp.asarray(ids),
            target_layers=target.layers,
            hidden_size=target.hidden_size,
            **options,
        )
    if any(map(layouts.is_eagle, found)):
        config, params, ids = layouts.read_eagle(json, dict(found), target)
        rotations = jnp.asarray(config.layers.ropes[0].table(positions))
        head = EagleHead.build(config, params, for_drafting)  # type: ignore[arg-type]
        return Eagle(
            head=head,
            rotations=rotations,
            token_ids=None if ids is None else jnp.asarray(ids),
            **options,
        )

    small = replace(Config.read(json), dtype=target.dtype)
    if vocabulary is not None:
        _check_tokenizer(folder, vocabulary)
    return DraftModel(
        model=Decoder.build(small, checkpoint.read_params(source, small), positions, for_drafting),
        **options,
    )
