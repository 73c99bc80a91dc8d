"""Writing to the paged KV cache: new keys and values, and the compaction of accepted paths.

Both arrays of the cache are [layers, blocks, strips, 16, width]: a block holds 16 tokens, and a
token is `strips` pieces of `width` numbers. For values a strip is a head. Keys are cut so that
one head's keys in a block form half a GEMM panel. Heads are padded with zeros to a multiple of 16.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from jax_spec.kernels import native
from jax_spec.kernels.linear import PANEL, depth, pad_last, round_up
from jax_spec.kernels.norm import normalize
from jax_spec.pytree import only, pick

BLOCK = PANEL // 2

Keys = Float[Array, "layers blocks strips 16 depth"]
Values = Float[Array, "layers blocks kv_heads 16 width"]


def page_shapes(
    kv_heads: int, head_size: int, dtype: DTypeLike
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of one block of one layer's keys and values."""
    width = round_up(head_size)
    return (kv_heads * width // depth(dtype), BLOCK, depth(dtype)), (kv_heads, BLOCK, width)


def check_pages(keys: Keys, values: Values, q_heads: int, head_size: int) -> None:
    fitting = page_shapes(values.shape[2], head_size, values.dtype)
    if (keys.shape[2:], values.shape[2:]) != fitting or keys.dtype != values.dtype:
        raise TypeError(f"heads of size {head_size} need pages of {fitting}, in one dtype")
    if q_heads % values.shape[2]:
        raise TypeError(f"{values.shape[2]} KV heads do not divide {q_heads} query heads")


def reserve(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An array with unspecified contents. On the CPU it takes memory only as it is written."""
    if not native.on_cpu_path():
        return jnp.zeros(shape, dtype)
    result = jax.ShapeDtypeStruct(shape, dtype)
    # The side effect keeps XLA from merging two equal calls and copying the result.
    return jax.ffi.ffi_call(native.PREFIX + "reserve", result, has_side_effect=True)()


def split_heads(
    qkv: Float32[Array, "rows qkv"],
    rotations: Float32[Array, "rows 2 half"],
    head_norms: Float32[Array, "2 size"] | None,
    q_heads: int,
    eps: float,
) -> tuple[
    Float32[Array, "rows q_heads size"],
    Float32[Array, "rows kv_heads size"],
    Float32[Array, "rows kv_heads size"],
]:
    """Queries, keys and values, the first two normalised if asked and rotated."""
    heads = qkv.reshape(len(qkv), -1, 2 * rotations.shape[2])
    cos, sin = rotations[:, :1], rotations[:, 1:]

    def prepare(x: Array, which: int) -> Array:
        a, b = jnp.split(x if head_norms is None else normalize(x, head_norms[which], eps), 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    keys, values = jnp.split(heads[:, q_heads:], 2, axis=1)
    return prepare(heads[:, :q_heads], 0), prepare(keys, 1), values


def _write(
    pages: Array, layer: Array | slice, cells: Int32[Array, " rows"], tokens: Array
) -> Array:
    where = pages.at[layer, cells // BLOCK, :, cells % BLOCK]
    return where.set(tokens.astype(pages.dtype), mode="drop", wrap_negative_indices=False)


@native.kernel(in_place=2)
def append_kv(
    keys: Keys,
    values: Values,
    qkv: Float32[Array, "rows qkv"],
    rotations: Float32[Array, "rows 2 half"],
    cells: Int32[Array, " rows"],
    head_norms: Float32[Array, "2 2*half"] | None,
    layer: Int32[Array, ""],
    *,
    q_heads: int,
    eps: float = 0.0,
) -> tuple[Keys, Values, Float32[Array, "rows queries"]]:
    """Store each row's key and value at its cell (16 * block + offset), and return the queries.

    `rotations` holds cosines, then sines. A row whose cell is -1 is padding.
    """
    q, k, v = split_heads(qkv, rotations, head_norms, q_heads, eps)
    check_pages(keys, values, q_heads, q.shape[2])
    k = pad_last(k).reshape(len(k), keys.shape[2], keys.shape[4])
    keys, values = _write(keys, layer, cells, k), _write(values, layer, cells, pad_last(v))
    return keys, values, q.reshape(len(q), -1)


def find_cells(tables: Int32[Array, "n table"], rows: Int32[Array, "n m"]) -> Int32[Array, "n m"]:
    """The cell that holds each cache row of each sequence, or -1 where it has no block."""
    blocks = pick(tables, rows // BLOCK)
    exists = (blocks >= 0) & (rows >= 0) & (rows < tables.shape[1] * BLOCK)
    return only(exists, blocks * BLOCK + rows % BLOCK)


@native.kernel(in_place=1)
def compact_cache(
    pages: Float[Array, "layers blocks strips 16 width"],
    tables: Int32[Array, "n table"],
    base: Int32[Array, " n"],
    path: Int32[Array, "n depth"],
) -> Float[Array, "layers blocks strips 16 width"]:
    """Move cache row `base + path[i]` to `base + i`. A path ascends, and is padded with -1."""
    depths = jnp.arange(path.shape[1])[None, :]
    sources = find_cells(tables, base[:, None] + path).ravel()
    targets = find_cells(tables, base[:, None] + depths).ravel()
    moves = (path > depths).ravel() & (sources >= 0) & (sources < pages.shape[1] * BLOCK)
    moved = pages[:, sources // BLOCK, :, sources % BLOCK]
    return _write(pages, slice(None), only(moves, targets), moved)
