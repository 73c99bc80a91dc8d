"""The prepacked GEMM, and the embedding lookup in the same panels.

Every kernel that takes `live_rows` leaves the later rows of its result unspecified.
"""

import enum
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int8, Int32, Shaped

from jax_spec.kernels.native import kernel
from jax_spec.kernels.slim import Strays, Units, Words, widen
from jax_spec.pytree import take

PANEL = 32  # outputs that the GEMM computes in one sweep over the inputs
RUN = 16  # inputs are padded to a multiple of this

Panels = Float[Array, "panels steps 32 depth"] | Int8[Array, "panels steps 32 depth"]


class Gate(enum.IntEnum):
    """How the first half of a projection's outputs gates the second."""

    NONE = 0
    SILU = 1
    GELU = 2  # the tanh form


def depth(dtype: DTypeLike) -> int:
    """Consecutive inputs that a panel stores side by side, as the dot-product instructions want."""
    return 2 if jnp.dtype(dtype) in (jnp.bfloat16, jnp.int8) else 1


def round_up(size: int, multiple: int = RUN) -> int:
    return -(-size // multiple) * multiple


def pad_last(x: Shaped[Array, "... size"], multiple: int = RUN) -> Shaped[Array, "... padded"]:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % multiple)])


def order_outputs(x: Shaped[Array, "outputs ..."], gate: Gate) -> Shaped[Array, "padded ..."]:
    """Pad the outputs to whole panels. When gated, each holds 16 gates and then their values."""
    halves = x.reshape(2 if gate else 1, -1, *x.shape[1:])
    width = PANEL // len(halves)
    halves = jnp.pad(halves, [(0, 0), (0, -halves.shape[1] % width)] + [(0, 0)] * (x.ndim - 1))
    panels = halves.reshape(len(halves), -1, width, *x.shape[1:])
    return panels.swapaxes(0, 1).reshape(-1, *x.shape[1:])


def restore_outputs(
    x: Shaped[Array, "padded ..."], features: int, gate: Gate
) -> Shaped[Array, "outputs ..."]:
    """Undo `order_outputs`, for a projection whose result has `features` columns."""
    parts = 2 if gate else 1
    halves = x.reshape(-1, parts, PANEL // parts, *x.shape[1:]).swapaxes(0, 1)
    return halves.reshape(parts, -1, *x.shape[1:])[:, :features].reshape(-1, *x.shape[1:])


@functools.partial(jax.jit, static_argnames="gate")
def pack(
    matrix: Shaped[Array, "outputs inputs"], gate: Gate
) -> Shaped[Array, "panels steps 32 depth"]:
    """Lay a matrix out in the order in which the GEMM reads it."""
    padded = pad_last(order_outputs(matrix, gate))
    return padded.reshape(len(padded) // PANEL, PANEL, -1, depth(matrix.dtype)).swapaxes(1, 2)


@functools.partial(jax.jit, static_argnames=("features", "inputs", "gate"))
def unpack(
    panels: Shaped[Array, "panels steps 32 depth"], features: int, inputs: int, gate: Gate
) -> Shaped[Array, "outputs inputs"]:
    """Undo `pack`, exactly."""
    padded = panels.swapaxes(1, 2).reshape(len(panels) * PANEL, -1)
    return restore_outputs(padded, features, gate)[:, :inputs]


def soft_cap(x: Float32[Array, "..."], cap: float) -> Float32[Array, "..."]:
    """Squash `x` into (-cap, cap). A cap of 0 is off."""
    return cap * jnp.tanh(x / cap) if cap else x


def contract(
    equation: str, a: Float[Array, "..."], b: Float[Array, "..."]
) -> Float32[Array, "..."]:
    """The precision of every product here: `a` is rounded to the dtype of `b`, sums are f32."""
    return jnp.einsum(
        equation,
        a.astype(b.dtype),
        b,
        preferred_element_type=jnp.float32,
        precision=lax.Precision.HIGHEST,
    )


def finish(
    sums: Float32[Array, "rows outputs"],
    bias: Float32[Array, " outputs"] | None,
    residual: Float32[Array, "rows features"] | None,
    gate: Gate,
    scale: float,
    cap: float,
) -> Float32[Array, "rows features"]:
    """What follows a product, in the order in which the GEMM fuses it."""
    y = sums if bias is None else sums + bias[None, :]
    if gate:
        gates, values = jnp.split(y, 2, axis=-1)
        y = (jax.nn.silu(gates) if gate == Gate.SILU else jax.nn.gelu(gates)) * values
    y = soft_cap(y * scale, cap)
    return y if residual is None else y + residual


def _contract_int8(
    x: Float32[Array, "rows inputs"], matrix: Int8[Array, "outputs inputs"]
) -> Float32[Array, "rows outputs"]:
    """Each row becomes int16, as finely as neither that nor an int32 sum can overflow."""
    magnitudes = jnp.maximum(jnp.abs(x), 1e-30)
    unit = jnp.maximum(magnitudes.max(1) / 32767, magnitudes.sum(1) * 2**-23)[:, None]
    return (jnp.round(x / unit).astype(jnp.int32) @ matrix.T.astype(jnp.int32)) * unit


def plain_panels(
    panels: Panels | Words, units: Units | None, strays: Strays | None
) -> tuple[Panels, Units | None]:
    """Widens slim panels. The units that remain are those of int8 ones."""
    if panels.dtype != jnp.uint32 and strays is None:
        return panels, units
    if panels.dtype != jnp.uint32 or units is None or strays is None:
        raise TypeError("slim panels need units and strays, and others take no strays")
    return widen(panels, units, strays), None


def check_panels(
    panels: Panels, units: Units | None, features: int, inputs: int, gate: Gate
) -> None:
    count = -(-features // (PANEL // 2 if gate else PANEL))
    fitting = count, round_up(inputs) // depth(panels.dtype), PANEL, depth(panels.dtype)
    if (units is not None) != (panels.dtype == jnp.int8):
        raise TypeError("int8 panels need units, and others take none")
    if panels.shape != fitting:
        raise TypeError(
            f"{inputs} inputs and {features} outputs need panels of {fitting}, not {panels.shape}"
        )


@kernel()
def linear(
    x: Float32[Array, "rows inputs"],
    panels: Panels | Words,
    units: Units | None,
    strays: Strays | None,
    bias: Float32[Array, " 32*panels"] | None,
    residual: Float32[Array, "rows features"] | None,
    live_rows: Int32[Array, ""],
    *,
    features: int,
    gate: Gate = Gate.NONE,
    scale: float = 1.0,
    cap: float = 0.0,
) -> Float32[Array, "rows features"]:
    """Multiply by a packed matrix and `finish`.

    `units` gives the value of 1 in each row of an int8 or slim matrix. It and the bias are in the
    order of `order_outputs`.
    """
    panels, units = plain_panels(panels, units, strays)
    check_panels(panels, units, features, x.shape[1], gate)
    if residual is not None and residual.shape[1] != features:
        raise TypeError(f"the residual has {residual.shape[1]} columns, not {features}")
    matrix = unpack(panels, features, x.shape[1], gate)
    if units is None:
        sums = contract("ri,oi->ro", x, matrix)
    else:
        sums = _contract_int8(x, matrix) * restore_outputs(units, features, gate)
    bias = None if bias is None else restore_outputs(bias, features, gate)
    return finish(sums, bias, residual, gate, scale, cap)


@kernel()
def embed(
    panels: Panels | Words,
    units: Units | None,
    strays: Strays | None,
    tokens: Int32[Array, " rows"],
    live_rows: Int32[Array, ""],
    *,
    features: int,
    scale: float = 1.0,
) -> Float32[Array, "rows features"]:
    """Read rows of a packed matrix, so that a tied embedding is stored once."""
    panels, units = plain_panels(panels, units, strays)
    check_panels(panels, units, len(panels) * PANEL, features, Gate.NONE)
    matrix = unpack(panels, len(panels) * PANEL, features, Gate.NONE)
    rows = take(matrix, tokens).astype(jnp.float32)
    return (rows if units is None else rows * take(units, tokens)[:, None]) * scale
