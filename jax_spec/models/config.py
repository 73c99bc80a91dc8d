"""The configuration that turns the one decoder into each family, read from a `config.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float32

from jax_spec.kernels.linear import Gate
from jax_spec.ragged import AttentionSpec

FAMILIES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3_text",
    "granitemoe",
    "mixtral",
    "qwen3_moe",
)
ACTIVATIONS = {"silu": Gate.SILU, "gelu_pytorch_tanh": Gate.GELU}
DTYPES = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding, as one angle per position for each pair of a head's dimensions."""

    frequencies: tuple[float, ...]

    @classmethod
    def read(cls, settings: Mapping[str, Any], head_size: int) -> "Rope":
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
        frequencies = 1 / np.float32(settings["rope_theta"]) ** exponents
        match kind := settings.get("rope_type", settings.get("type", "default")):
            case "linear":
                frequencies /= settings["factor"]
            case "llama3":
                turns = settings["original_max_position_embeddings"] * frequencies / (2 * math.pi)
                low, high = settings["low_freq_factor"], settings["high_freq_factor"]
                unscaled = np.clip((turns - low) / (high - low), 0, 1)
                frequencies *= unscaled + (1 - unscaled) / settings["factor"]
            case _ if kind != "default":
                raise ValueError(f"RoPE scaling {kind!r} is not supported (only linear and llama3)")
        if settings.get("partial_rotary_factor", 1) != 1:
            raise ValueError("partial_rotary_factor is not supported")
        return cls(tuple(frequencies.tolist()))

    def table(self, length: int) -> Float32[np.ndarray, "length 2 half"]:
        """Cosines and sines. A table, because XLA's own may round differently for each shape."""
        angles = np.outer(
            np.arange(length, dtype=np.float32), np.array(self.frequencies, np.float32)
        )
        return np.stack([np.cos(angles), np.sin(angles)], 1)


@dataclass(frozen=True, kw_only=True)
class Config:
    """A decoder's architecture. `Config.read` makes one from the keys of a `config.json`."""

    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of each expert, if there are any
    q_heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    windows: tuple[int, ...]  # one per layer; 0 attends to everything
    ropes: tuple[Rope, ...]  # the last serves the layers that have a window
    eps: float
    attention_scale: float
    gate: Gate
    dtype: str
    end_ids: tuple[int, ...]
    tied_embedding: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    head_norms: bool  # on each query and key head
    sandwich_norms: bool  # after each block too, with weights stored less 1
    embedding_scale: float
    attention_cap: float
    logit_cap: float
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    experts: int = 0
    top_k: int = 0
    renormalize_gates: bool = True  # over the chosen experts
    tensor_axis: str | None = None  # these two name mesh axes, in one device's share of a decoder
    expert_axis: str | None = None

    @property
    def layers(self) -> int:
        """How many there are."""
        return len(self.windows)

    def attention(self, layer: int) -> AttentionSpec:
        """That layer's heads, scale and window."""
        return AttentionSpec(
            self.q_heads, self.attention_scale, self.attention_cap, self.windows[layer], self.eps
        )

    def rope_index(self, layer: int) -> int:
        """Which of `ropes` that layer uses."""
        return -1 if self.windows[layer] else 0

    @classmethod
    def read(cls, json: Mapping[str, Any]) -> "Config":
        """Raises a `ValueError` that names whatever is missing or not supported."""
        try:
            return _read(json)
        except KeyError as error:
            raise ValueError(f"config.json lacks {error}") from None
        except (TypeError, AttributeError) as error:
            raise ValueError(f"config.json holds a value of the wrong type: {error}") from None


def token_ids(value: int | list[int] | None) -> tuple[int, ...]:
    """Configs give one id, a list, or nothing."""
    return () if value is None else (value,) if isinstance(value, int) else tuple(value)


# What transformers assumes where a family's config is silent, and differs from Llama's.
_GEMMA = {
    "tie_word_embeddings": True,
    "head_dim": 256,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {
        "sliding_window": 4096,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    },
    "mixtral": {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
    },
    "qwen2": _QWEN,
    "qwen3_moe": _QWEN | {"num_key_value_heads": 4},
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma2": _GEMMA
    | {
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 8192,
    },
    "gemma3_text": _GEMMA
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "max_position_embeddings": 131072},
}


def _size(json: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = json[key] if default is None else json.get(key) or default
    if not (type(value) is int and 0 < value <= (4096 if key == "num_hidden_layers" else 2**24)):
        raise ValueError(f"config.json has {key} = {value!r:.40}, which is not a usable size")
    return value


def _windows(family: str, json: Mapping[str, Any]) -> tuple[int, ...]:
    layers = range(_size(json, "num_hidden_layers"))
    if family.startswith("qwen") and not json.get("use_sliding_window"):
        return (0,) * len(layers)
    if family.startswith(("qwen", "gemma")) and (kinds := json.get("layer_types")):
        if len(kinds) != len(layers) or set(kinds) - {"full_attention", "sliding_attention"}:
            raise ValueError(
                "layer_types must give full_attention or sliding_attention for each layer"
            )
        sliding = [kind == "sliding_attention" for kind in kinds]
    elif family.startswith("gemma"):
        period = 2 if family == "gemma2" else _size(json, "sliding_window_pattern", 6)
        sliding = [(layer + 1) % period != 0 for layer in layers]
    else:
        first = json["max_window_layers"] if family in ("qwen2", "qwen3") else 0
        sliding = [family not in ("llama", "granitemoe") and layer >= first for layer in layers]
    return tuple(
        _size(json, "sliding_window") if s and json.get("sliding_window") else 0 for s in sliding
    )


def _ropes(family: str, json: Mapping[str, Any], head_size: int) -> tuple[Rope, ...]:
    base = {
        "rope_theta": json.get("rope_theta", 1e4),
        "partial_rotary_factor": json.get("partial_rotary_factor", 1),
    }
    given = json.get("rope_scaling") or json.get("rope_parameters") or {}
    settings = [base | given.get("full_attention", given)]
    if family == "gemma3_text":
        settings.append(
            {"rope_theta": json["rope_local_base_freq"]} | given.get("sliding_attention", {})
        )
    return tuple(Rope.read(one, head_size) for one in settings)


def _with_experts(config: Config, json: Mapping[str, Any]) -> Config:
    experts = _size(json, "num_experts" if "num_experts" in json else "num_local_experts")
    top_k = _size(json, "num_experts_per_tok")
    if top_k > experts:
        raise ValueError(f"num_experts_per_tok is {top_k}, and there are {experts} experts")
    config = replace(config, experts=experts, top_k=top_k)
    if config.family == "qwen3_moe":
        if json.get("mlp_only_layers") or json.get("decoder_sparse_step", 1) != 1:
            raise ValueError("mlp_only_layers and decoder_sparse_step are not supported")
        return replace(
            config,
            intermediate_size=_size(json, "moe_intermediate_size"),
            renormalize_gates=bool(json.get("norm_topk_prob")),
        )
    if config.family == "granitemoe":
        keys = (
            "embedding_multiplier",
            "attention_multiplier",
            "residual_multiplier",
            "logits_scaling",
        )
        embedding, attention, residual, logits = (float(json.get(key, 1)) for key in keys)
        return replace(
            config,
            embedding_scale=embedding,
            attention_scale=attention,
            residual_scale=residual,
            logit_scale=1 / logits,
        )
    return config


def _read(json: Mapping[str, Any]) -> Config:
    if (family := json.get("model_type")) not in FAMILIES:
        raise ValueError(
            f"the architecture {family!r} is not supported (only {', '.join(FAMILIES)})"
        )
    if quantization := json.get("quantization_config"):
        raise ValueError(
            f"quantised checkpoints ({quantization.get('quant_method')}) are not supported"
        )
    for option in ("rope_interleaved", "use_bidirectional_attention"):
        if json.get(option):
            raise ValueError(f"{option} is not supported")
    json = _DEFAULTS.get(family, {}) | dict(json)
    gemma = family.startswith("gemma")
    activation = json["hidden_activation"] if gemma else json.get("hidden_act", "silu")
    if activation not in ACTIVATIONS:
        raise ValueError(
            f"the activation {activation!r} is not supported (only {', '.join(ACTIVATIONS)})"
        )
    if (dtype := json.get("dtype") or json.get("torch_dtype") or "float32") not in DTYPES:
        raise ValueError(f"the dtype {dtype!r} is not supported (only {', '.join(DTYPES)})")

    hidden, q_heads = _size(json, "hidden_size"), _size(json, "num_attention_heads")
    kv_heads = _size(json, "num_key_value_heads", q_heads)
    head_size = _size(json, "head_dim", hidden // q_heads)
    if q_heads % kv_heads or head_size % 2:
        raise ValueError(
            "num_key_value_heads must divide num_attention_heads, and head_dim be even"
        )
    attention_bias = bool(json.get("attention_bias")) and family not in (
        "mistral",
        "mixtral",
        "qwen2",
    )
    config = Config(
        family=family,
        vocab_size=_size(json, "vocab_size"),
        hidden_size=hidden,
        intermediate_size=_size(json, "intermediate_size"),
        q_heads=q_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_positions=_size(json, "max_position_embeddings", 2048),
        windows=_windows(family, json),
        ropes=_ropes(family, json, head_size),
        eps=float(json.get("rms_norm_eps", 1e-6)),
        attention_scale=(json["query_pre_attn_scalar"] if gemma else head_size) ** -0.5,
        gate=ACTIVATIONS[activation],
        dtype=dtype,
        end_ids=token_ids(json.get("eos_token_id")),
        tied_embedding=bool(json.get("tie_word_embeddings")),
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias,
        mlp_bias=family == "llama" and bool(json.get("mlp_bias")),
        head_norms=family in ("qwen3", "qwen3_moe", "gemma3_text"),
        sandwich_norms=gemma,
        embedding_scale=hidden**0.5 if gemma else 1.0,
        attention_cap=float((family == "gemma2" and json["attn_logit_softcapping"]) or 0),
        logit_cap=float((gemma and json.get("final_logit_softcapping")) or 0),
    )
    return (
        _with_experts(config, json) if family in ("granitemoe", "mixtral", "qwen3_moe") else config
    )
