"""The sampling noise: a hash of (seed, sample index, position, token), alike on all platforms."""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int, UInt32

Bits = TypeVar("Bits", Array, np.ndarray)


def scramble(x: Bits) -> Bits:
    """MurmurHash3's finaliser: a bijection on uint32 in which each bit affects all."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def stream_key(seed: int, sample: int = 0) -> UInt32[np.ndarray, "2"]:
    """The key of one sample of a request with a 64-bit seed."""
    return np.random.SeedSequence(seed % 2**64, spawn_key=(sample,)).generate_state(2)


def fold(keys: UInt32[Array, "... 2"], counter: Int[Array, "..."]) -> UInt32[Array, "... 2"]:
    """Derive independent keys, one for each value of a counter such as the position."""
    first = scramble(keys[..., 0] + scramble(counter.astype(jnp.uint32) ^ keys[..., 1]))
    return jnp.stack([first, scramble(keys[..., 1] + first)], -1)


def gumbel(keys: UInt32[Array, "... 2"], tokens: Int[Array, "... k"]) -> Float32[Array, "... k"]:
    """Standard Gumbel noise for each token, under a position's key."""
    bits = scramble(scramble(tokens.astype(jnp.uint32) + keys[..., :1]) ^ keys[..., 1:])
    # Large noise comes from small uniforms, where floats are dense, so rare tokens get their due.
    uniform = jnp.minimum(((bits >> 1).astype(jnp.float32) + 0.5) * 2**-31, 1 - 2**-24)
    return -jnp.log(-jnp.log1p(-uniform))
