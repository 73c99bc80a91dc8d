"""A hash table from the last few tokens of a text to what may follow them.

A pattern says which of those tokens a key is made of, with the newest last: "xx" is the last two,
and "x_" only the one before the last. A collision costs nothing but a bad draft.
"""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from jax_spec.drafters.evidence import add_up
from jax_spec.drafters.growing import RECENT
from jax_spec.kernels.native import on_cpu_path
from jax_spec.kernels.noise import scramble
from jax_spec.pytree import only, put, pytree, take


def keys_of(
    recent: Int32[Array, "... recent"], patterns: Iterable[str], salt: Array | int = 0
) -> UInt32[Array, "... patterns"]:
    """A hash of each text under each pattern."""
    used = np.array([[mark == "x" for mark in pattern.rjust(RECENT)] for pattern in patterns])
    weights = np.where(used, scramble(np.arange(1, RECENT + 1, dtype=np.uint32)) | 1, np.uint32(0))
    terms = (recent[..., None, :] + 2).astype(jnp.uint32) * weights
    return scramble(terms.sum(-1, dtype=jnp.uint32) + salt)


@pytree
class Successors:
    # The bits of a key, k tokens and their probabilities. Of three arrays, XLA would copy one.
    entries: UInt32[Array, "size 1+2*k"]

    @classmethod
    def init(cls, size: int, k: int) -> "Successors":
        return cls(jnp.zeros((size, 1 + 2 * k), jnp.uint32))

    def _cells(self, keys: UInt32[Array, "..."]) -> Int32[Array, "..."]:
        return (keys % len(self.entries)).astype(jnp.int32)

    def store(
        self,
        wanted: Bool[Array, " m"],
        keys: UInt32[Array, "m patterns"],
        tokens: Int32[Array, "m #patterns k"],
        probs: Float32[Array, "m #patterns k"],
    ) -> "Successors":
        """Of several entries for one cell, the last stays."""
        cells = only(wanted[:, None], self._cells(keys))
        if not on_cpu_path():  # where any write to a cell may win, devices would draft apart
            flat, order = cells.ravel(), jnp.argsort(cells.ravel(), stable=True)
            last = flat[order] != jnp.append(flat[order][1:], -1)
            cells = only(last[jnp.argsort(order)], flat).reshape(cells.shape)
        shape = *keys.shape, tokens.shape[-1]
        bits = (jnp.broadcast_to(x, shape).view(jnp.uint32) for x in (tokens, probs))
        return put(self, cells, Successors(jnp.concatenate([keys[..., None], *bits], -1)))

    def blend(
        self,
        wanted: Bool[Array, " m"],
        keys: UInt32[Array, "m patterns"],
        tokens: Int32[Array, "m k"],
        probs: Float32[Array, "m k"],
        share: float,
    ) -> "Successors":
        """Like `store`, but an entry that is there already gives way by only `share`."""
        old_tokens, old_probs = self.find(keys)
        shares = jnp.where(old_tokens[..., :1] >= 0, share, 1)
        both = jnp.concatenate(
            [jnp.broadcast_to(tokens[:, None], old_tokens.shape), old_tokens], -1
        )
        mixed = jnp.concatenate([shares * probs[:, None], (1 - shares) * old_probs], -1)
        best, order = lax.top_k(add_up(both, mixed), tokens.shape[1])
        return self.store(wanted, keys, jnp.take_along_axis(both, order, -1, mode="clip"), best)

    def find(
        self, keys: UInt32[Array, "... patterns"]
    ) -> tuple[Int32[Array, "... patterns k"], Float32[Array, "... patterns k"]]:
        """A key that is not there has tokens of -1."""
        entries = take(self.entries, self._cells(keys))
        tokens, probs = jnp.split(entries[..., 1:], 2, -1)
        probs = jnp.where(entries[..., :1] == keys[..., None], probs.view(jnp.float32), 0)
        return only(probs > 0, tokens.view(jnp.int32)), probs
