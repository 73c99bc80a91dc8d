"""bf16 weights in 12 bits, without loss. A decode step waits for memory, so it gains a quarter.

Nearly all weights of one output lie within 16 binades of its largest. Divided by that power of
two, its `unit`, they all have the same top four exponent bits, which need not be stored. So three
words hold four pairs of weights: the fourth lies in the spare bits of the others. The few weights
that are too small, the `strays`, are listed per panel, and stand in the words as 2 ** -15.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, BFloat16, Bool, Float32, Int32, UInt32

from jax_spec.kernels.native import kernel
from jax_spec.pytree import put

Plain = BFloat16[Array, "panels steps 32 2"]
Words = UInt32[Array, "panels groups 3 32"]
Units = Float32[Array, " 32*panels"]
Strays = Int32[Array, "panels room 2"]  # the place in a plain panel or -1, and the bits as an f32

SPARE_BITS = np.uint32(0x78007800)
SMALLEST_PAIR = np.uint32(0x38003800)
EXPONENT, ONE, SMALLEST = 0x7F80, 0x3F80, 0x3800


def _rotate_left(words: UInt32[Array, "..."], by: int) -> UInt32[Array, "..."]:
    return words << by | words >> (32 - by)


@kernel()
def slim(panels: Plain) -> tuple[Words, Units, Strays, Bool[Array, " panels"]]:
    """The slim form, and whether each panel fits it: it is finite, and has room for its strays."""
    (count, steps, _, _), room = panels.shape, 16 + panels.shape[1] // 8
    bits = lax.bitcast_convert_type(panels, jnp.uint16).astype(jnp.int32)
    exponents = bits & EXPONENT
    tops = exponents.max((1, 3), keepdims=True)
    held = ((tops - exponents < 16 << 7) & (exponents > 0)) | (bits & 0x7FFF | tops == 0)
    scaled = jnp.where(held, bits - tops + ONE, SMALLEST).astype(jnp.uint16)
    pairs = lax.bitcast_convert_type(scaled, jnp.uint32).reshape(count, steps // 4, 4, -1)
    spare = jnp.stack([_rotate_left(pairs[:, :, 3], by) for by in (28, 24, 20)], 2)

    def strays(bits: Array, held: Array) -> Array:
        places = jnp.flatnonzero(~held, size=room, fill_value=-1).astype(jnp.int32)
        return jnp.stack([places, jnp.where(places >= 0, bits.ravel()[places] << 16, 0)], 1)

    return (
        pairs[:, :, :3] & ~SPARE_BITS | spare & SPARE_BITS,
        lax.bitcast_convert_type(tops.ravel() << 16, jnp.float32),
        jax.vmap(strays)(bits, held),
        (tops < EXPONENT).all((1, 2, 3)) & ((~held).sum((1, 2, 3)) <= room),
    )


@jax.jit
def widen(words: Words, units: Units, strays: Strays) -> Plain:
    """Undo `slim`, exactly."""
    spare = (_rotate_left(words[:, :, i] & SPARE_BITS, 4 + 4 * i) for i in range(3))
    pairs = jnp.concatenate([words, jnp.stack([sum(spare)], 2)], 2) & ~SPARE_BITS | SMALLEST_PAIR
    scaled = lax.bitcast_convert_type(pairs, jnp.uint16).astype(jnp.int32)
    tops = lax.bitcast_convert_type(units, jnp.int32).reshape(len(words), 1, 1, -1, 1) >> 16
    bits = (scaled + tops - ONE).reshape(len(words), -1)
    bits = jax.vmap(put)(bits, strays[..., 0], strays[..., 1] >> 16).astype(jnp.uint16)
    return lax.bitcast_convert_type(bits, jnp.bfloat16).reshape(len(words), -1, words.shape[3], 2)
