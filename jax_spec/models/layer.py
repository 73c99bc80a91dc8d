"""One decoder layer: the same code serves the paged cache, training, and draft heads."""

from collections.abc import Callable
from typing import TypeVar

from jaxtyping import Array, Float32, Int32

from jax_spec.kernels.norm import rms_norm
from jax_spec.models.config import Config
from jax_spec.models.linear import Count, Rows, Weight, linear
from jax_spec.pytree import pytree

C = TypeVar("C")
Scale = Float32[Array, " hidden"]
HeadNorms = Float32[Array, "2 head_size"] | None

# Takes the fused queries, keys and values; returns the new cache and each row's mixed values.
Attend = Callable[[Rows, HeadNorms], tuple[C, Rows]]


@pytree
class Layer:
    qkv: Weight
    out: Weight
    gate_up: Weight
    down: Weight
    mlp_norm: Scale
    attention_norm: Scale | None = None
    head_norms: HeadNorms = None
    post_attention_norm: Scale | None = None
    post_mlp_norm: Scale | None = None


def _effective(config: Config, scale: Array) -> Array:
    return scale + 1 if config.sandwich_norms else scale


def norm(
    config: Config,
    scale: Scale | None,
    x: Rows,
    live: Count,
    *,
    rows: Int32[Array, " picked"] | None = None,
    residual: Rows | None = None,
) -> Rows:
    if scale is None:
        return x
    return rms_norm(x, _effective(config, scale), rows, residual, live, eps=config.eps)


def _add_block(
    config: Config, weight: Weight, post_norm: Scale | None, y: Rows, x: Rows, live: Count
) -> Rows:
    if post_norm is None:
        return linear(weight, y, live, residual=x)
    return norm(config, post_norm, linear(weight, y, live), live, residual=x)


def run_layer(
    config: Config,
    layer: Layer,
    x: Rows,
    live: Count,
    attend: Attend[C],
    normed: Rows | None = None,
) -> tuple[C, Rows]:
    """Attention reads `normed` if it is given, and else the layer's own norm of `x`."""
    normed = norm(config, layer.attention_norm, x, live) if normed is None else normed
    head_norms = None if layer.head_norms is None else _effective(config, layer.head_norms)
    cache, mixed = attend(linear(layer.qkv, normed, live), head_norms)
    x = _add_block(config, layer.out, layer.post_attention_norm, mixed, x, live)
    gated = linear(layer.gate_up, norm(config, layer.mlp_norm, x, live), live)
    return cache, _add_block(config, layer.down, layer.post_mlp_norm, gated, x, live)
