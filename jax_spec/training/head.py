"""A new EAGLE-3 head for a target, and how it is saved: in the layout of `speculators`."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32
from safetensors.numpy import save_file

from jax_spec.drafters.eagle_head import EagleConfig
from jax_spec.drafters.layouts import eagle3_config
from jax_spec.models import Config, Params, tensors
from jax_spec.training.objective import Teacher


def head_json(target: Config, draft_vocab_size: int, target_name: str = "") -> dict[str, Any]:
    """One layer of the target's sizes. Its extra norms tame features of very unequal scale."""
    last = target.layers - 1
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": target_name, "architectures": []},
        },
        "draft_vocab_size": draft_vocab_size,
        "eagle_aux_hidden_state_layer_ids": [min(2, last), target.layers // 2, last],
        "fc_norm": True,
        "norm_before_residual": True,
        "transformer_layer_config": {
            "model_type": "llama",
            "vocab_size": target.vocab_size,
            "hidden_size": target.hidden_size,
            "intermediate_size": target.intermediate_size,
            "num_hidden_layers": 1,
            "num_attention_heads": target.q_heads,
            "num_key_value_heads": target.kv_heads,
            "head_dim": target.head_size,
            "hidden_act": "silu",
            "max_position_embeddings": target.max_positions,
            "rms_norm_eps": target.eps,
            "rope_theta": 10000.0,
        },
    }


def head_config(target: Config, draft_vocab_size: int) -> EagleConfig:
    """The shape of the head that `train` makes for this target."""
    return eagle3_config(head_json(target, draft_vocab_size), target)


def frequent_tokens(counts: np.ndarray, size: int) -> Int32[Array, " size"]:
    """The draft vocabulary, ascending. Ties go to low ids, which are the common pieces."""
    return jnp.asarray(np.sort(np.argsort(-counts, kind="stable")[:size]), jnp.int32)


def init(config: EagleConfig, teacher: Teacher, key: Array) -> dict[str, Array]:
    """The weights that are trained: all but the output layer."""
    shapes = tensors.all_shapes(config.parts())
    del shapes["lm_head.weight"]
    return tensors.random_tensors(shapes, key, jnp.float32) | {
        "norm.weight": teacher.final_norm.copy()
    }


def save(
    folder: str | os.PathLike[str],
    target: Config,
    params: Params,
    teacher: Teacher,
    target_name: str = "",
) -> None:
    """The folder appears whole or not at all, and never in place of other files."""
    folder, ids = Path(folder), np.asarray(teacher.token_ids, np.int64)
    params = {**params, "lm_head.weight": teacher.output}
    stored = {name: np.asarray(x.astype(target.dtype)) for name, x in params.items()}
    stored |= {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(target.vocab_size), ids)}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (draft := Path(scratch, "head")).mkdir()
        (draft / "config.json").write_text(
            json.dumps(head_json(target, len(ids), target_name), indent=2)
        )
        save_file(stored, draft / "model.safetensors", {"format": "pt"})
        draft.rename(folder)
