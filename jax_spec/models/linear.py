"""A projection's weights, dense, packed, slim or int8, behind one `linear`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from jax_spec.kernels import linear as gemm
from jax_spec.kernels.experts import grouped_linear, multiply_groups
from jax_spec.kernels.linear import Gate
from jax_spec.kernels.native import cpu
from jax_spec.kernels.slim import Strays, Units, Words, slim
from jax_spec.pytree import pytree, static, take

Rows = Float32[Array, "rows _"]
Count = Int32[Array, ""]

SLIM_ON = ("avx512_bf16",)


@pytree
class Dense:
    """As in a checkpoint: differentiable, and multiplied by XLA."""

    matrix: Float[Array, "*experts outputs inputs"]
    bias: Float32[Array, " outputs"] | None = None
    gate: Gate = static(default=Gate.NONE)

    @jax.jit
    def packed(self) -> "Packed":
        if self.matrix.ndim == 3:
            return jax.vmap(Dense.packed)(self)
        outputs, inputs = self.matrix.shape
        bias = None if self.bias is None else gemm.order_outputs(self.bias, self.gate)
        features = outputs // (2 if self.gate else 1)
        return Packed(gemm.pack(self.matrix, self.gate), bias, self.gate, features, inputs)

    def fastest(self) -> "Packed":
        """Packed, and slim too where the CPU can widen weights while it waits for them."""
        return self.packed().slimmed() if cpu.instruction_set() in SLIM_ON else self.packed()

    @jax.jit
    def quantized(self) -> "Packed":
        """Packed as int8, with one unit per output. For drafts, which cannot change the result."""
        if self.matrix.ndim == 3:  # the grouped GEMM has no int8 form
            return self.packed()
        matrix = self.matrix.astype(jnp.float32)
        units = jnp.maximum(jnp.abs(matrix).max(1), 1e-30) / 127
        integers = replace(self, matrix=jnp.round(matrix / units[:, None]).astype(jnp.int8))
        return replace(integers.packed(), units=gemm.order_outputs(units, self.gate))

    def dense(self) -> "Dense":
        return self


@pytree
class Packed:
    """In the panels that the CPU's GEMM streams."""

    panels: gemm.Panels | Words
    bias: Float32[Array, " 32*panels"] | None
    gate: Gate = static()
    features: int = static()
    inputs: int = static()
    units: Units | None = None  # of int8 and slim panels
    strays: Strays | None = None  # of slim panels

    def slimmed(self) -> "Packed":
        """On the host: the same weights in 12 bits, if they are bf16 and fit."""
        if self.panels.dtype != jnp.bfloat16:
            return self
        words, units, strays, fits = (jax.vmap(slim) if self.panels.ndim == 5 else slim)(
            self.panels
        )
        if not np.asarray(fits).all():
            return self
        return replace(self, panels=words, units=units, strays=strays)

    def dense(self) -> Dense:
        if self.panels.ndim == 5:
            return jax.vmap(Packed.dense)(self)
        panels, units = gemm.plain_panels(self.panels, self.units, self.strays)
        units, bias = jax.tree.map(
            lambda x: gemm.restore_outputs(x, self.features, self.gate), (units, self.bias)
        )
        matrix = gemm.unpack(panels, self.features, self.inputs, self.gate)
        return Dense(matrix if units is None else matrix * units[:, None], bias, self.gate)


Weight = Dense | Packed


def outputs_of(weight: Weight) -> int:
    return len(weight.matrix) if isinstance(weight, Dense) else weight.features


def linear(
    weight: Weight,
    x: Rows,
    live_rows: Count,
    *,
    residual: Rows | None = None,
    scale: float = 1.0,
    cap: float = 0.0,
) -> Rows:
    """Project, add the bias, gate, scale, soft-cap, and add the residual."""
    if isinstance(weight, Dense):
        sums = gemm.contract("ri,oi->ro", x, weight.matrix)
        return gemm.finish(sums, weight.bias, residual, weight.gate, scale, cap)
    operands = x, weight.panels, weight.units, weight.strays, weight.bias, residual, live_rows
    return gemm.linear(*operands, features=weight.features, gate=weight.gate, scale=scale, cap=cap)


def grouped(
    weight: Weight, x: Float32[Array, "rows #k _"], groups: Int32[Array, "rows k"], live_rows: Count
) -> Float32[Array, "rows k _"]:
    """Project each entry by its group's matrix in a stack. Other entries give zeros."""
    if isinstance(weight, Dense):
        return multiply_groups(x, weight.matrix, groups, weight.gate)
    operands = x, weight.panels, weight.units, weight.strays, groups, live_rows
    return grouped_linear(*operands, features=weight.features, gate=weight.gate)


def embed(
    weight: Weight, tokens: Int32[Array, " rows"], live_rows: Count, scale: float = 1.0
) -> Rows:
    if isinstance(weight, Dense):
        return take(weight.matrix, tokens).astype(jnp.float32) * scale
    operands = weight.panels, weight.units, weight.strays, tokens, live_rows
    return gemm.embed(*operands, features=weight.inputs, scale=scale)
