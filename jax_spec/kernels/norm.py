"""RMS normalisation."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from jax_spec.kernels.native import kernel
from jax_spec.pytree import take


def normalize(
    x: Float32[Array, "... size"], scale: Float32[Array, " size"], eps: float
) -> Float32[Array, "... size"]:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * scale


@kernel()
def rms_norm(
    x: Float32[Array, "sources size"],
    scale: Float32[Array, " size"],
    rows: Int32[Array, " rows"] | None,
    residual: Float32[Array, "sources size"] | None,
    live_rows: Int32[Array, ""],
    *,
    eps: float,
) -> Float32[Array, "rows size"]:
    """Normalise the given rows of `x`; or all of them, adding any residual."""
    if rows is not None and residual is not None:
        raise TypeError("rms_norm takes rows or a residual, not both")
    y = normalize(x if rows is None else take(x, rows), scale, eps)
    return y if residual is None else y + residual
