"""One decoder layer: the same code serves the paged cache, training, draft heads and meshes."""

import functools
import operator
from collections.abc import Callable
from typing import TypeVar

from jax import lax
from jaxtyping import Array, Float32, Int32

from jax_spec import balance
from jax_spec.kernels.experts import choose_experts, mix_experts
from jax_spec.kernels.native import on_cpu_path
from jax_spec.kernels.norm import rms_norm
from jax_spec.models.config import Config
from jax_spec.models.linear import Count, Rows, Weight, grouped, linear
from jax_spec.pytree import pytree

C = TypeVar("C")
Scale = Float32[Array, " hidden"]
HeadNorms = Float32[Array, "2 head_size"] | None
Chosen = Int32[Array, "rows top_k"] | None

# Takes the fused queries, keys and values; returns the new cache and each row's mixed values.
Attend = Callable[[Rows, HeadNorms], tuple[C, Rows]]


@pytree
class Layer:
    """With a router, `gate_up` and `down` are stacks: of experts, or of a placement's slots."""

    qkv: Weight
    out: Weight
    gate_up: Weight
    down: Weight
    mlp_norm: Scale
    attention_norm: Scale | None = None
    head_norms: HeadNorms = None
    post_attention_norm: Scale | None = None
    post_mlp_norm: Scale | None = None
    router: Weight | None = None
    placement: balance.Placement | None = None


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


def _sum_over(axis: str, x: Rows) -> Rows:
    """On CPUs in rank order, since an all-reduce may add each row up in an order of its own."""
    if not on_cpu_path():
        return lax.psum(x, axis)
    return functools.reduce(operator.add, lax.all_gather(x, axis))


def _add_block(
    config: Config, weight: Weight, post_norm: Scale | None, y: Rows, x: Rows, live: Count
) -> Rows:
    fused = post_norm is None and config.tensor_axis is None
    y = linear(weight, y, live, residual=x if fused else None, scale=config.residual_scale)
    if fused:
        return y
    y = _sum_over(config.tensor_axis, y) if config.tensor_axis else y
    return x + y if post_norm is None else norm(config, post_norm, y, live, residual=x)


def _add_experts(
    config: Config, layer: Layer, router: Weight, y: Rows, x: Rows, live: Count, turn: Array | int
) -> tuple[Rows, Chosen]:
    chosen, gates = choose_experts(
        linear(router, y, live), live, k=config.top_k, renormalize=config.renormalize_gates
    )
    slots, axis = chosen, config.expert_axis
    if layer.placement is not None and axis:
        first = lax.axis_index(axis) * layer.placement.slot_expert.shape[1]
        slots = balance.route(layer.placement, chosen, turn) - first
    outputs = grouped(layer.down, grouped(layer.gate_up, y[:, None], slots, live), slots, live)
    outputs = lax.psum(outputs, axis) if axis else outputs  # exact: all ranks but one hold zeros
    if config.tensor_axis is None or config.tensor_axis == axis:
        return mix_experts(outputs, gates, x, live, scale=config.residual_scale), chosen
    partial = mix_experts(outputs, gates, None, live, scale=config.residual_scale)
    return x + _sum_over(config.tensor_axis, partial), chosen


def run_layer(
    config: Config,
    layer: Layer,
    x: Rows,
    live: Count,
    attend: Attend[C],
    normed: Rows | None = None,
    turn: Array | int = 0,
) -> tuple[C, Rows, Chosen]:
    """Returns the cache, the new residual stream, and the experts that each row chose.

    Attention reads `normed` if it is given, and else the layer's own norm of `x`. `turn` should
    change from step to step, so that an expert's replicas take turns.
    """
    normed = norm(config, layer.attention_norm, x, live) if normed is None else normed
    head_norms = None if layer.head_norms is None else _effective(config, layer.head_norms)
    cache, mixed = attend(linear(layer.qkv, normed, live), head_norms)
    x = _add_block(config, layer.out, layer.post_attention_norm, mixed, x, live)
    normed = norm(config, layer.mlp_norm, x, live)
    if layer.router:
        return cache, *_add_experts(config, layer, layer.router, normed, x, live, turn)
    gated = linear(layer.gate_up, normed, live)
    return cache, _add_block(config, layer.down, layer.post_mlp_norm, gated, x, live), None
