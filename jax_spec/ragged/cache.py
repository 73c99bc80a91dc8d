"""The paged KV cache, and attention through it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32

from jax_spec.kernels import attention
from jax_spec.kernels import cache as pages
from jax_spec.kernels.atoms import Atoms, build_atoms
from jax_spec.kernels.cache import BLOCK
from jax_spec.pytree import only, pytree, take
from jax_spec.ragged.batch import Batch

Q_BLOCK = 24


@dataclass(frozen=True)
class Layout:
    """The sizes that every cache of one state shares."""

    slots: int
    length: int  # cache rows that a sequence may use
    blocks: int

    @property
    def table_width(self) -> int:
        """Blocks that a sequence may use."""
        return -(-self.length // BLOCK)


@dataclass(frozen=True)
class AttentionSpec:
    """What is static in one layer's attention."""

    q_heads: int
    scale: float
    cap: float = 0.0  # soft-caps the scores; 0 is off
    window: int = 0  # attends to this many positions; 0 is all
    eps: float = 0.0  # of the norms on query and key heads


@pytree
class Plan:
    """A batch's way through the cache, built once and shared by every layer."""

    batch: Batch
    atoms: Atoms
    cells: Int32[Array, " rows"]

    @classmethod
    def of(cls, batch: Batch, max_atoms: int | None = None) -> "Plan":
        """By default there is room for as many atoms as any batch of this shape can need."""
        sequences, rows = batch.sequences, len(batch.seq)
        busy = min(len(sequences.slots), rows)
        max_atoms = max_atoms or busy + (rows - busy) // Q_BLOCK
        atoms = build_atoms(
            sequences.n_tokens, sequences.seen, q_block=Q_BLOCK, kv_block=BLOCK, max_atoms=max_atoms
        )
        cells = pages.find_cells(take(sequences.tables, batch.seq), batch.cache_rows[:, None])
        return cls(batch, atoms, only(batch.seq >= 0, cells[:, 0]))


@pytree
class KVCache:
    """Keys and values of all layers, in blocks of 16 tokens."""

    keys: pages.Keys
    values: pages.Values

    @classmethod
    def init(
        cls, layers: int, blocks: int, kv_heads: int, head_size: int, dtype: DTypeLike
    ) -> "KVCache":
        """Its contents are unspecified until they are written."""
        shapes = pages.page_shapes(kv_heads, head_size, dtype)
        return cls(*(pages.reserve((layers, blocks, *shape), dtype) for shape in shapes))

    def attend(
        self,
        plan: Plan,
        layer: Int32[Array, ""],
        qkv: Float32[Array, "rows qkv"],
        rotations: Float32[Array, "rows 2 half"],
        head_norms: Float32[Array, "2 size"] | None,
        spec: AttentionSpec,
    ) -> tuple["KVCache", Float32[Array, "rows queries"]]:
        """Store the batch's keys and values, then attend, so that new tokens see each other."""
        atoms, batch = plan.atoms, plan.batch
        keys, values, queries = pages.append_kv(
            self.keys,
            self.values,
            qkv,
            rotations,
            plan.cells,
            head_norms,
            layer,
            q_heads=spec.q_heads,
            eps=spec.eps,
        )
        mixed = attention.attend(
            *(queries, keys, values, batch.sequences.tables),
            *(atoms.seq, atoms.q_start, atoms.q_len, atoms.total_extent),
            *(batch.prefix, batch.masks, layer),
            q_heads=spec.q_heads,
            q_block=Q_BLOCK,
            scale=spec.scale,
            cap=spec.cap,
            window=spec.window,
        )
        return KVCache(keys, values), mixed

    def compact(
        self,
        tables: Int32[Array, "n table"],
        roots: Int32[Array, " n"],
        path: Int32[Array, "n depth"],
    ) -> "KVCache":
        """Move each path next to its root. Keys were rotated by position, so they fit."""
        return jax.tree.map(lambda array: pages.compact_cache(array, tables, roots, path), self)

    def copy_blocks(self, sources: Int32[Array, " n"], targets: Int32[Array, " n"]) -> "KVCache":
        """A copy is the compaction of a two-block sequence onto its second block."""
        second_block = jnp.tile(jnp.arange(BLOCK, 2 * BLOCK, dtype=jnp.int32), (len(sources), 1))
        return self.compact(jnp.stack([targets, sources], 1), jnp.zeros_like(sources), second_block)
