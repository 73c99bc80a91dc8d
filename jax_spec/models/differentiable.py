"""The decoder's forward pass for a trainer: plain JAX, with no cache, from checkpoint tensors."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from jax_spec import kernels
from jax_spec.kernels.cache import split_heads
from jax_spec.kernels.linear import contract, soft_cap
from jax_spec.models.config import Config
from jax_spec.models.decoder import Decoder
from jax_spec.models.layer import HeadNorms, norm, run_layer
from jax_spec.models.linear import Rows
from jax_spec.models.tensors import Params
from jax_spec.pytree import take
from jax_spec.ragged import AttentionSpec

Heads = Float32[Array, "batch kv_heads length size"]


def to_heads(
    qkv: Rows, rotations: Array, head_norms: HeadNorms, spec: AttentionSpec, batch: int
) -> tuple[Float32[Array, "batch kv_heads group length size"], Heads, Heads]:
    """Rotated queries, keys and values of `batch` texts of equal length."""
    q, k, v = (
        x.reshape(batch, -1, *x.shape[1:]).swapaxes(1, 2)
        for x in split_heads(qkv, rotations, head_norms, spec.q_heads, spec.eps)
    )
    return q.reshape(batch, k.shape[1], -1, *q.shape[2:]), k, v


def from_heads(mixed: Float32[Array, "batch kv_heads group length size"]) -> Rows:
    batch, _, _, length, _ = mixed.shape
    return mixed.transpose(0, 3, 1, 2, 4).reshape(batch * length, -1)


def _attend(
    config: Config,
    layer: int,
    rotations: Array,
    distance: Array,
    visible: Array,
    qkv: Rows,
    head_norms: HeadNorms,
) -> tuple[None, Rows]:
    spec = config.attention(layer)
    q, k, v = to_heads(qkv, rotations, head_norms, spec, len(visible))
    scores = soft_cap(
        contract("bhgqd,bhkd->bhgqk", q, k.astype(config.dtype)) * spec.scale, spec.cap
    )
    visible &= (distance < spec.window) | (spec.window == 0)
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
    return None, from_heads(contract("bhgqk,bhkd->bhgqd", weights, v.astype(config.dtype)))


def forward(
    config: Config,
    params: Params,
    tokens: Int[Array, "batch length"],
    mask: Bool[Array, "batch length"] | None = None,
) -> Float32[Array, "batch length vocab"]:
    """Logits at every position. `mask` is false for padding, on either side."""
    tokens = jnp.asarray(tokens, jnp.int32)
    (batch, length), rows = tokens.shape, jnp.int32(tokens.size)
    real = jnp.ones(tokens.shape, bool) if mask is None else jnp.asarray(mask, bool)
    positions = jnp.maximum(jnp.cumsum(real, 1) - 1, 0)
    visible = (jnp.tri(length, dtype=bool) & real[:, None]) | jnp.eye(length, dtype=bool)
    distance = positions[:, :, None] - positions[:, None]
    with kernels.definitions():
        model = Decoder.build(config, params, length, finish=dict)
        x, rotations = model.embed(tokens.ravel(), rows), take(model.rotations, positions.ravel())
        for i, layer in enumerate(model.layers):
            attend = functools.partial(
                _attend, config, i, rotations[config.rope_index(i)], distance, visible
            )
            _, x, _ = run_layer(config, layer, x, rows, attend)
        return model.unembed(norm(config, model.final_norm, x, rows), rows).reshape(
            batch, length, -1
        )
