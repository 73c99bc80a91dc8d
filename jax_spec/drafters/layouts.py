"""The published layouts of EAGLE and Medusa checkpoints, read into one form each."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jax_spec.drafters.eagle_head import EagleConfig
from jax_spec.drafters.medusa import MedusaHead
from jax_spec.models import Config, tensors
from jax_spec.models.decoder import for_drafting
from jax_spec.models.tensors import Projection

Json = Mapping[str, Any]
Tensors = dict[str, np.ndarray]

_EAGLE_NAMES = {r"^midlayer\.": "layers.0.", r"^transformer\.": "layers.0.", r"^fusion_fc\.": "fc."}
_MEDUSA_PREFIX = r"^medusa_heads?\."


def _renamed(found: Tensors, patterns: Mapping[str, str]) -> Tensors:
    for pattern, replacement in patterns.items():
        found = {re.sub(pattern, replacement, name): tensor for name, tensor in found.items()}
    return found


def is_eagle(name: str) -> bool:
    return name.startswith(("fc.", "fusion_fc.", "midlayer.", "layers.0.hidden_norm."))


def is_medusa(name: str) -> bool:
    return bool(re.match(rf"{_MEDUSA_PREFIX}|\d+\.\d+\.linear\.|blocks\.\d+\.layers\.", name))


def _check_ids(ids: np.ndarray, target: Config, name: str) -> np.ndarray:
    if ids.ndim != 1 or ids.dtype.kind != "i" or not ((ids >= 0) & (ids < target.vocab_size)).all():
        raise ValueError(
            f"{name} names tokens outside the target's vocabulary of {target.vocab_size}"
        )
    return ids.astype(np.int32)


def _eagle3_taps(json: Json, target: Config) -> tuple[int, ...]:
    nested, count = json.get("eagle_config") or {}, target.layers
    if nested.get("use_aux_hidden_state") is False:
        return (count,)
    outputs = [layer + 1 for layer in nested.get("eagle_aux_hidden_state_layer_ids") or []]
    taps = tuple(
        json.get("eagle_aux_hidden_state_layer_ids") or outputs or (2, count // 2, count - 3)
    )
    if not all(0 <= tap < count for tap in taps):
        raise ValueError(
            f"the head reads the inputs of layers {list(taps)}, and the target has {count} layers"
        )
    return taps


def _head_config(json: Json, target: Config, names: Collection[str]) -> EagleConfig:
    """What all versions share. Where configs are unreliable, the tensors' names decide."""
    count = len({name.split(".")[1] for name in names if name.startswith("layers.")}) or 1
    keys = dict(json.get("transformer_layer_config", json)) | {
        "num_hidden_layers": count,
        "dtype": target.dtype,
    }
    family = (
        "qwen2"
        if keys.get("qkv_bias")
        else "qwen3"
        if "layers.0.self_attn.q_norm.weight" in names
        else "llama"
    )
    layers = Config.read(keys | {"model_type": family, "use_sliding_window": False})
    feature_size = json.get("target_hidden_size") or layers.hidden_size
    own_embedding = "embed_tokens.weight" in names
    if feature_size != target.hidden_size:
        raise ValueError(
            f"the head is for a hidden size of {feature_size}, not {target.hidden_size}"
        )
    if layers.hidden_size != feature_size and not own_embedding:
        raise ValueError(
            "a head of another hidden size than the target's needs its own embed_tokens.weight"
        )
    return EagleConfig(
        layers=layers,
        taps=(target.layers,),
        feature_size=feature_size,
        own_embedding=own_embedding,
        fc_bias="fc.bias" in names,
    )


def eagle3_config(json: Json, target: Config, names: Collection[str] = ()) -> EagleConfig:
    if json.get("norm_before_fc") and json.get("fc_norm"):
        raise ValueError("norm_before_fc and fc_norm cannot be combined")
    common, speculators = _head_config(json, target, names), "transformer_layer_config" in json
    return replace(
        common,
        taps=_eagle3_taps(json, target),
        draft_vocab_size=json.get("draft_vocab_size") or common.layers.vocab_size,
        has_fc=(json.get("eagle_config") or {}).get("use_aux_hidden_state", True),
        norm_before_fc=bool(json.get("norm_before_fc")),
        fc_norm=bool(json.get("fc_norm")),
        norm_before_residual=bool(json.get("norm_before_residual")),
        # One key, two meanings.
        norm_before_head=speculators or bool(json.get("norm_output", True)),
        feed_back_normed=speculators and bool(json.get("norm_output")),
    )


def read_eagle(
    json: Json, found: Tensors, target: Config
) -> tuple[EagleConfig, Tensors, np.ndarray | None]:
    """The head's config, its tensors under the names that this expects, and its token ids."""
    found = {
        name: x
        for name, x in _renamed(found, _EAGLE_NAMES).items()
        if not name.endswith("rotary_emb.inv_freq")
    }
    if "layers.0.hidden_norm.weight" not in found:
        return _head_config(json, target, found), found, None
    offsets, _ = found.pop("d2t", None), found.pop("t2d", None)
    config = eagle3_config(json, target, found)
    if offsets is None and config.draft_vocab_size == config.layers.vocab_size:
        return config, found, None
    if offsets is None or offsets.shape != (config.draft_vocab_size,):
        raise ValueError(
            f"a draft vocabulary of {config.draft_vocab_size} tokens needs a d2t of that size"
        )
    return config, found, _check_ids(np.arange(len(offsets)) + offsets, target, "d2t")


def read_medusa(
    json: Json, found: Tensors, target: Config
) -> tuple[tuple[MedusaHead, ...], np.ndarray | None]:
    """The heads, counted from the tensors since published configs miscount, and token ids."""
    names = {
        _MEDUSA_PREFIX: "",
        r"^(\d+)\.(\d+)\.linear\.": r"blocks.\1.layers.\2.",
        r"^(\d+)\.\d+\.weight": r"lm_heads.\1.weight",
    }
    found = _renamed(found, names)
    ids = _check_ids(found.pop("token_map"), target, "token_map") if "token_map" in found else None
    if json.get("original_lm_head") and "lm_heads.0.weight" in found:
        found["lm_head.weight"] = found.pop("lm_heads.0.weight")
    places = {
        tuple(map(int, name.split(".")[1:4:2]))
        for name in found
        if re.match(r"blocks\.\d+\.layers\.\d+\.", name)
    }
    heads, depth = (len(set(axis)) for axis in zip(*places, strict=True))
    hidden, outputs = target.hidden_size, [name for name in found if name.startswith("lm_head")]
    if ids is not None:  # some store every row, and leave the cut to the loader
        found |= {
            name: found[name][ids]
            for name in outputs
            if len(found[name]) > len(ids) and len(found[name]) > ids.max()
        }

    def parts(head: int) -> tensors.Parts:
        blocks = (f"blocks.{head}.layers.{i}" for i in range(depth))
        own: tensors.Parts = {
            name: Projection({name: hidden}, hidden, f"{name}.bias" in found) for name in blocks
        }
        output = "lm_head" if "lm_head.weight" in found else f"lm_heads.{head}"
        size = len(ids) if ids is not None else len(found[outputs[0]]) if outputs else 0
        return own | ({"output": Projection({output: size}, hidden)} if size else {})

    groups = [parts(head) for head in range(heads)]
    tensors.check_params(tensors.all_shapes(groups), found)
    built = (tensors.assemble(group, found, target.dtype, for_drafting) for group in groups)
    return tuple(
        MedusaHead(
            output=fields.pop("output", None),
            blocks=tuple(fields[name] for name in group if name in fields),
        )
        for group, fields in zip(groups, built, strict=True)
    ), ids
