"""Which checkpoint tensors make up each weight. Loading, checking and exporting all read this."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jax_spec.kernels.linear import Gate
from jax_spec.models.config import Config
from jax_spec.models.linear import Dense, Weight

Params = Mapping[str, Any]  # JAX or NumPy arrays by checkpoint name, in checkpoint shapes
Shapes = dict[str, tuple[int, ...]]


def _join(params: Params, names: Iterable[str], dtype: DTypeLike) -> Array:
    """Tensors from a file stay on the host, until each device is given its share."""
    arrays = [params[name] for name in names]
    xp: Any = np if all(isinstance(x, np.ndarray) for x in arrays) else jnp
    return xp.concatenate([xp.asarray(x, jnp.dtype(dtype)) for x in arrays])


@dataclass(frozen=True)
class Projection:
    """Matrices that read the same input, fused into one."""

    outputs: dict[str, int]  # by module name
    inputs: int
    bias: bool = False
    gate: Gate = Gate.NONE

    def shapes(self) -> Shapes:
        matrices: Shapes = {
            f"{name}.weight": (size, self.inputs) for name, size in self.outputs.items()
        }
        return matrices | {
            f"{name}.bias": (size,) for name, size in self.outputs.items() if self.bias
        }

    def fuse(self, params: Params, dtype: DTypeLike) -> Dense:
        def joined(kind: str) -> Array:
            return _join(params, [f"{name}.{kind}" for name in self.outputs], dtype)

        return Dense(
            joined("weight"), joined("bias").astype(np.float32) if self.bias else None, self.gate
        )

    def split(self, weight: Weight) -> dict[str, Array]:
        dense, cuts = weight.dense(), np.cumsum(list(self.outputs.values()))[:-1]
        fused = [dense.matrix] if dense.bias is None else [dense.matrix, dense.bias]
        return dict(
            zip(self.shapes(), (part for x in fused for part in jnp.split(x, cuts)), strict=True)
        )


@dataclass(frozen=True)
class Scales:
    """The weights of one norm, or of several stacked."""

    modules: tuple[str, ...]
    size: int

    def shapes(self) -> Shapes:
        return {f"{name}.weight": (self.size,) for name in self.modules}

    def fuse(self, params: Params, dtype: DTypeLike) -> Array:
        scales = _join(params, self.shapes(), dtype).astype(np.float32)
        return scales.reshape(-1, self.size) if len(self.modules) > 1 else scales

    def split(self, scales: Array) -> dict[str, Array]:
        return dict(zip(self.shapes(), scales.reshape(-1, self.size), strict=True))


@dataclass(frozen=True)
class Experts:
    """One projection of every expert: stored as one stack, or by expert if the names have a {}."""

    modules: tuple[str, ...]
    shape: tuple[int, int, int]
    gate: Gate = Gate.NONE

    def shapes(self) -> Shapes:
        count, outputs, inputs = self.shape
        if "{}" not in self.modules[0]:
            return {f"{self.modules[0]}.weight": self.shape}
        each = outputs // len(self.modules), inputs
        return {
            f"{name.format(expert)}.weight": each
            for expert in range(count)
            for name in self.modules
        }

    def fuse(self, params: Params, dtype: DTypeLike) -> Dense:
        return Dense(_join(params, self.shapes(), dtype).reshape(self.shape), None, self.gate)

    def split(self, weight: Weight) -> dict[str, Array]:
        shapes = self.shapes()
        return dict(
            zip(
                shapes, weight.dense().matrix.reshape(-1, *next(iter(shapes.values()))), strict=True
            )
        )


Parts = dict[str, Projection | Scales | Experts]  # by field name

# The module of a layer's experts; and in it the router, the gate and up, and the down projections.
_EXPERT_NAMES = {
    "granitemoe": ("block_sparse_moe", "router.layer", ["input_linear"], "output_linear"),
    "mixtral": ("block_sparse_moe", "gate", ["experts.{}.w1", "experts.{}.w3"], "experts.{}.w2"),
    "qwen3_moe": (
        "mlp",
        "gate",
        ["experts.{}.gate_proj", "experts.{}.up_proj"],
        "experts.{}.down_proj",
    ),
}


def _expert_parts(config: Config, prefix: str) -> Parts:
    module, router, gate_up, down = _EXPERT_NAMES[config.family]
    count = config.experts
    hidden = config.hidden_size
    inner = config.intermediate_size
    prefix = f"{prefix}.{module}"
    return {
        "router": Projection({f"{prefix}.{router}": count}, hidden),
        "gate_up": Experts(
            tuple(f"{prefix}.{name}" for name in gate_up), (count, 2 * inner, hidden), config.gate
        ),
        "down": Experts((f"{prefix}.{down}",), (count, hidden, inner)),
    }


def layer_parts(config: Config, prefix: str, qkv_inputs: int | None = None) -> Parts:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.q_heads * config.head_size, config.kv_heads * config.head_size
    attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
    qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
    norms = {"attention_norm": "input", "mlp_norm": "post_attention"}
    if config.sandwich_norms:
        norms |= {
            "post_attention_norm": "post_attention",
            "mlp_norm": "pre_feedforward",
            "post_mlp_norm": "post_feedforward",
        }
    parts: Parts = {
        "qkv": Projection(qkv, qkv_inputs or hidden, config.qkv_bias),
        "out": Projection({f"{attention}.o_proj": hidden}, queries, config.out_bias),
        "gate_up": Projection(
            {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner},
            hidden,
            config.mlp_bias,
            config.gate,
        ),
        "down": Projection({f"{mlp}.down_proj": hidden}, inner, config.mlp_bias),
        **{field: Scales((f"{prefix}.{name}_layernorm",), hidden) for field, name in norms.items()},
    }
    if config.head_norms:
        parts["head_norms"] = Scales(
            (f"{attention}.q_norm", f"{attention}.k_norm"), config.head_size
        )
    return parts | _expert_parts(config, prefix) if config.experts else parts


def decoder_parts(config: Config) -> list[Parts]:
    """What lies outside the layers, then each layer."""
    outer: Parts = {
        "embedding": Projection({"model.embed_tokens": config.vocab_size}, config.hidden_size),
        "final_norm": Scales(("model.norm",), config.hidden_size),
    }
    if not config.tied_embedding:
        outer["head"] = Projection({"lm_head": config.vocab_size}, config.hidden_size)
    return [outer, *(layer_parts(config, f"model.layers.{i}") for i in range(config.layers))]


def all_shapes(groups: list[Parts]) -> Shapes:
    return {
        name: shape
        for parts in groups
        for part in parts.values()
        for name, shape in part.shapes().items()
    }


def parameter_count(config: Config) -> int:
    return sum(map(math.prod, all_shapes(decoder_parts(config)).values()))


def expert_parameter_count(config: Config) -> int:
    return 3 * config.layers * config.experts * config.hidden_size * config.intermediate_size


def check_params(expected: Shapes, params: Params) -> None:
    """Refuse missing, unknown, misshapen and non-float tensors, without reading any."""
    if not isinstance(params, Mapping):
        raise ValueError(
            f"params must map checkpoint names to arrays, not be a {type(params).__name__}"
        )
    found = getattr(params, "headers", params)
    for problem, names in {
        "lack": expected.keys() - found.keys(),
        "hold unknown": found.keys() - expected.keys(),
    }.items():
        if names:
            some = ", ".join(sorted(map(str, names))[:4])
            raise ValueError(f"the weights {problem} tensors: {some} ({len(names)} in all)")
    for name, shape in expected.items():
        if (actual := getattr(found[name], "shape", None)) != shape:
            raise ValueError(f"{name} has shape {actual}, and the config needs {shape}")
        if not jnp.issubdtype(found[name].dtype, jnp.floating):
            raise ValueError(f"{name} has dtype {found[name].dtype}, which is not a float")


def assemble(
    parts: Parts, params: Params, dtype: DTypeLike, finish: Callable[[Any], Any]
) -> dict[str, Any]:
    """Fuse one group's tensors into fields, and `finish` them before the next group is read."""
    return finish({field: part.fuse(params, dtype) for field, part in parts.items()})


def export(parts: Parts, fields: Mapping[str, Any], dtype: DTypeLike) -> dict[str, Array]:
    """Undo `assemble`, exactly."""
    tensors = (part.split(fields[field]) for field, part in parts.items())
    return {name: jnp.array(x, dtype) for split in tensors for name, x in split.items()}


def random_tensors(shapes: Shapes, key: Array, dtype: DTypeLike) -> dict[str, Array]:
    """Norms near 1, and everything else small enough to keep activations near 1."""

    def sample(name: str, key: Array) -> Array:
        noise = jax.random.normal(key, shapes[name]) / math.sqrt(shapes[name][-1])
        return (noise + ("norm" in name)).astype(dtype)

    return dict(zip(shapes, map(sample, shapes, jax.random.split(key, len(shapes))), strict=True))


def random_params(config: Config, key: Array) -> dict[str, Array]:
    """Untrained weights for a configuration."""
    return random_tensors(all_shapes(decoder_parts(config)), key, config.dtype)
