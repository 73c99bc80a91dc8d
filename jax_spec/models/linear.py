"""A projection's weights, dense or packed, behind one `linear`."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from jax_spec.kernels import linear as gemm
from jax_spec.kernels.linear import Gate
from jax_spec.pytree import pytree, static, take

Rows = Float32[Array, "rows _"]
Count = Int32[Array, ""]


@pytree
class Dense:
    """As in a checkpoint: differentiable, and multiplied by XLA."""

    matrix: Float[Array, "outputs inputs"]
    bias: Float32[Array, " outputs"] | None = None
    gate: Gate = static(default=Gate.NONE)

    def packed(self) -> "Packed":
        outputs, inputs = self.matrix.shape
        bias = None if self.bias is None else gemm.order_outputs(self.bias, self.gate)
        return Packed(gemm.pack(self.matrix, self.gate), bias, self.gate, outputs // (2 if self.gate else 1), inputs)

    def dense(self) -> "Dense":
        return self


@pytree
class Packed:
    """In the panels that the CPU's GEMM streams."""

    panels: Float[Array, "panels steps 32 depth"]
    bias: Float32[Array, " 32*panels"] | None
    gate: Gate = static()
    features: int = static()
    inputs: int = static()

    def dense(self) -> Dense:
        bias = None if self.bias is None else gemm.restore_outputs(self.bias, self.features, self.gate)
        return Dense(gemm.unpack(self.panels, self.features, self.inputs, self.gate), bias, self.gate)


Weight = Dense | Packed


def linear(weight: Weight, x: Rows, live_rows: Count, *, residual: Rows | None = None, scale: float = 1.0, cap: float = 0.0) -> Rows:
    """Project, add the bias, gate, scale, soft-cap, and add the residual."""
    if isinstance(weight, Dense):
        sums = gemm.contract("ri,oi->ro", x, weight.matrix)
        return gemm.finish(sums, weight.bias, residual, weight.gate, scale, cap)
    options = {"features": weight.features, "gate": weight.gate, "scale": scale, "cap": cap}
    return gemm.linear(x, weight.panels, weight.bias, residual, live_rows, **options)  # type: ignore[arg-type]


def embed(weight: Weight, tokens: Int32[Array, " rows"], live_rows: Count, scale: float = 1.0) -> Rows:
    if isinstance(weight, Dense):
        return take(weight.matrix, tokens).astype(jnp.float32) * scale
    return gemm.embed(weight.panels, tokens, live_rows, features=weight.inputs, scale=scale)
