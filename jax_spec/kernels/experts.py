"""Mixtures of experts: the router's choice, the grouped GEMM, and the weighted sum."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32, UInt32

from jax_spec.kernels.linear import Gate, check_panels, finish, plain_panels, unpack
from jax_spec.kernels.native import kernel
from jax_spec.pytree import only


@kernel()
def choose_experts(
    logits: Float32[Array, "rows experts"],
    live_rows: Int32[Array, ""],
    *,
    k: int,
    renormalize: bool,
) -> tuple[Int32[Array, "rows k"], Float32[Array, "rows k"]]:
    """Each row's best `k` experts, or -1 for padding; and their softmax among those or all."""
    values, chosen = lax.top_k(logits, k)
    gates = jnp.exp(values - jax.nn.logsumexp(values if renormalize else logits, -1, keepdims=True))
    return only((jnp.arange(len(logits)) < live_rows)[:, None], chosen), gates


def multiply_groups(
    x: Float32[Array, "rows #k inputs"],
    matrices: Float[Array, "groups outputs inputs"],
    groups: Int32[Array, "rows k"],
    gate: Gate,
) -> Float32[Array, "rows k features"]:
    """Multiply each entry by the matrix of its group. An entry with no such group gives zeros."""
    count, inputs = len(matrices), x.shape[2]
    flat = jnp.where((groups >= 0) & (groups < count), groups, count).ravel()
    order = jnp.argsort(flat)
    entries = jnp.broadcast_to(x, (*groups.shape, inputs)).reshape(-1, inputs)[order]
    sums = lax.ragged_dot(
        entries.astype(matrices.dtype),
        matrices.swapaxes(1, 2),
        jnp.bincount(flat, length=count + 1)[:count],
        precision=lax.Precision.HIGHEST,
        preferred_element_type=jnp.float32,
    )
    sums = jnp.where((flat < count)[:, None], sums[jnp.argsort(order)], 0)
    return finish(sums, None, None, gate, 1.0, 0.0).reshape(*groups.shape, -1)


@kernel()
def grouped_linear(
    x: Float32[Array, "rows #k inputs"],
    panels: Float[Array, "groups panels steps 32 depth"] | UInt32[Array, "groups panels _ 3 32"],
    units: Float32[Array, "groups 32*panels"] | None,
    strays: Int32[Array, "groups panels room 2"] | None,
    groups: Int32[Array, "rows k"],
    live_rows: Int32[Array, ""],
    *,
    features: int,
    gate: Gate = Gate.NONE,
) -> Float32[Array, "rows k features"]:
    """`multiply_groups` on packed matrices, which reads only those that some entry chose."""
    panels, units = jax.vmap(plain_panels)(panels, units, strays)
    check_panels(panels[0], units, features, x.shape[2], gate)
    return multiply_groups(
        x, jax.vmap(lambda one: unpack(one, features, x.shape[2], gate))(panels), groups, gate
    )


@kernel()
def mix_experts(
    outputs: Float32[Array, "rows k size"],
    gates: Float32[Array, "rows k"],
    residual: Float32[Array, "rows size"] | None,
    live_rows: Int32[Array, ""],
    *,
    scale: float,
) -> Float32[Array, "rows size"]:
    """Summed in the order of choice, so that where an expert ran cannot change the rounding."""
    terms = jnp.unstack(outputs * gates[..., None], axis=1)
    return finish(sum(terms[1:], terms[0]), None, residual, Gate.NONE, scale, 0.0)
