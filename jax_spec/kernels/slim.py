"""bf16 weights in 12 bits, without loss. A decode step waits for memory, so it gains a quarter.

Nearly all weights of one output lie within 16 binades of its largest. Divided by that power of
two, its `unit`, they all have the same top four exponent bits, which need not be stored. The few
weights that are too small, the `strays`, are listed per panel, and stand in the rest as 2 ** -15.

A group of eight inputs has three planes of 128 bytes. The first two hold the low bytes of four
inputs each, as [8 quads of columns][2 pairs of inputs][4 columns][2], which is the order in which
x86 zips bytes. The third holds a nibble for each of those: the sign, and three exponent bits.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Bool, Float32, Int32, UInt32

from jax_spec.kernels.native import kernel
from jax_spec.pytree import only, put

Plain = BFloat16[Array, "panels steps 32 2"]
Words = UInt32[Array, "panels groups 3 32"]
Units = Float32[Array, " 32*panels"]
Strays = Int32[Array, "panels room 2"]  # the place in a plain panel or -1, and the bits as an f32

EXPONENT, ONE, SMALLEST = 0x7F80, 0x3F80, 0x3800


@kernel()
def slim(panels: Plain) -> tuple[Words, Units, Strays, Bool[Array, " panels"]]:
    """The slim form, and whether each panel fits it: it is finite, and has room for its strays."""
    (count, steps, _, _), room = panels.shape, 16 + panels.shape[1] // 8
    bits = lax.bitcast_convert_type(panels, jnp.uint16).astype(jnp.int32)
    exponents = bits & EXPONENT
    tops = exponents.max((1, 3), keepdims=True)
    held = ((tops - exponents < 16 << 7) & (exponents > 0)) | (bits & 0x7FFF | tops == 0)
    scaled = jnp.where(held, bits - tops + ONE, SMALLEST)
    low = scaled.reshape(count, steps // 4, 2, 2, -1, 8).swapaxes(3, 4)
    nibbles = low >> 12 & 8 | low >> 8 & 7
    planes = jnp.concatenate([low, nibbles[:, :, :1] | nibbles[:, :, 1:] << 4], 2).astype(jnp.uint8)

    def strays(bits: Array, held: Array) -> Array:
        missed, places = lax.top_k((~held).ravel().astype(jnp.int32), room)  # ties to the first
        places = only(missed > 0, places)
        return jnp.stack([places, jnp.where(places >= 0, bits.ravel()[places] << 16, 0)], 1)

    return (
        lax.bitcast_convert_type(planes.reshape(count, steps // 4, 3, -1, 4), jnp.uint32),
        lax.bitcast_convert_type(tops.ravel() << 16, jnp.float32),
        jax.vmap(strays)(bits, held),
        (tops < EXPONENT).all((1, 2, 3)) & ((~held).sum((1, 2, 3)) <= room),
    )


@jax.jit
def widen(words: Words, units: Units, strays: Strays) -> Plain:
    """Undo `slim`, exactly."""
    count, groups, _, columns = words.shape
    planes = lax.bitcast_convert_type(words, jnp.uint8).astype(jnp.int32)
    nibbles = jnp.stack([planes[:, :, 2], planes[:, :, 2] >> 4], 2)
    scaled = (nibbles & 8) << 12 | SMALLEST | (nibbles & 7) << 8 | planes[:, :, :2]
    scaled = scaled.reshape(count, 2 * groups, -1, 2, 8).swapaxes(2, 3)
    tops = lax.bitcast_convert_type(units, jnp.int32).reshape(count, 1, columns, 1) >> 16
    bits = (scaled.reshape(count, -1, columns, 2) + tops - ONE).reshape(count, -1)
    bits = jax.vmap(put)(bits, strays[..., 0], strays[..., 1] >> 16).astype(jnp.uint16)
    return lax.bitcast_convert_type(bits, jnp.bfloat16).reshape(count, -1, columns, 2)
