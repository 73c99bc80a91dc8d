"""The adapter for a model with a dense cache, which is how most JAX models are written."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jax_spec.kernels.attention import mask_bits
from jax_spec.models.interface import Model, Output
from jax_spec.pytree import only, pick, put, pytree, static, take
from jax_spec.ragged import Batch, Layout


@pytree
class DenseCache:
    user: Any
    lengths: Int32[Array, " slots"]  # rows to keep, also of slots that sit a step out
    length: int = static()


@pytree
class DenseModel(Model):
    """A `Model` over `apply(params, tokens, positions, mask, cache, write_index)`.

    `tokens` and `positions` are [slots, chunk] and `mask` is [slots, chunk, length]. `apply` writes
    row b's keys and values at `write_index[b]` onwards, attends to the cache where the mask is
    true, and returns logits [slots, chunk, vocab] and the new cache. `make_cache(slots, length)`
    returns a pytree of arrays, each with those sizes on `slot_axis` and `length_axis`.
    """

    params: Any
    apply: Callable[..., tuple[Array, Any]] = static()
    make_cache: Callable[[int, int], Any] = static()
    chunk: int = static(default=16)  # every pass computes this many rows for each slot
    slot_axis: int = static(default=0)
    length_axis: int = static(default=1)

    @property
    def max_chunk(self) -> int:
        return self.chunk

    def init_cache(self, layout: Layout) -> DenseCache:
        length = layout.length + self.chunk  # a pass writes its padding too
        return DenseCache(
            self.make_cache(layout.slots, length), jnp.zeros(layout.slots, jnp.int32), length
        )

    def forward(
        self, cache: DenseCache, batch: Batch, taps: tuple[int, ...] = ()
    ) -> tuple[DenseCache, Output]:
        if taps:
            raise ValueError(
                "a DenseModel has no hidden states to tap; use lookup or a draft model"
            )
        sequences, columns = batch.sequences, jnp.arange(self.chunk)
        slots = only(sequences.n_tokens > 0, sequences.slots)
        starts, counts = (
            put(jnp.zeros_like(cache.lengths), slots, x)
            for x in (sequences.starts, sequences.n_tokens)
        )
        write_index = put(cache.lengths, slots, sequences.seen)
        rows = only(columns < counts[:, None], starts[:, None] + columns)  # padding repeats row 0

        tokens, positions, prefix, masks = take(
            (batch.tokens, batch.positions, batch.prefix, batch.masks), rows
        )
        bits, bit = mask_bits(masks), jnp.arange(cache.length) - prefix[..., None]
        mask = (bit < 0) | (
            jnp.take_along_axis(bits, jnp.maximum(bit, 0), -1, mode="fill", fill_value=0) == 1
        )
        logits, user = self.apply(self.params, tokens, positions, mask, cache.user, write_index)

        seq = take(batch.seq, batch.logit_rows)
        wanted = logits[take(sequences.slots, seq), batch.logit_rows - take(sequences.starts, seq)]
        return DenseCache(user, write_index + counts, cache.length), Output(wanted)

    def commit(self, cache: DenseCache, batch: Batch, path: Int32[Array, "n depth"]) -> DenseCache:
        path, depths = path[:, : self.chunk], jnp.arange(min(path.shape[1], self.chunk))
        slots = only(path[:, 0] >= 0, batch.sequences.slots)
        roots = put(jnp.zeros_like(cache.lengths), slots, batch.sequences.roots)
        moves = put(jnp.tile(depths, (len(roots), 1)), slots, jnp.maximum(path, depths))

        def compact(array: Array) -> Array:
            rows = jnp.moveaxis(array, (self.slot_axis, self.length_axis), (0, 1))
            moved = pick(rows, roots[:, None] + moves)
            rows = jax.vmap(
                lambda old, new, root: lax.dynamic_update_slice_in_dim(old, new, root, 0)
            )(rows, moved, roots)
            return jnp.moveaxis(rows, (0, 1), (self.slot_axis, self.length_axis))

        lengths = put(
            cache.lengths, slots, batch.sequences.roots + (path >= 0).sum(1, dtype=jnp.int32)
        )
        return DenseCache(jax.tree.map(compact, cache.user), lengths, cache.length)
