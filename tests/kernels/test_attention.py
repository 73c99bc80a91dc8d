import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import both, lineage

from jax_spec import ragged
from jax_spec.tree import packed_masks

NODES, TABLE, ROWS = 40, 36, 832


@jax.jit(static_argnames="spec")
def attend(cache, tables, seen, n_chunk, n_nodes, parents, inputs, head_norms, spec):
    """`inputs` holds each sequence's fused q, k and v by cache row."""
    none = jnp.zeros_like(seen)
    sequences = ragged.Sequences(jnp.arange(len(seen)), tables, seen, n_chunk, n_nodes, none, none)
    batch = ragged.pack(sequences, tables, parents, packed_masks(parents), rows=ROWS, logit_rows=1)
    size = inputs.shape[2] // (spec.q_heads + 2 * cache.values.shape[2])
    table = rotation_table(size)
    qkv = inputs[batch.seq, batch.cache_rows]
    return cache.attend(
        ragged.Plan.of(batch),
        np.int32(1),
        qkv,
        jnp.asarray(table)[batch.positions],
        head_norms,
        spec,
    )


def rotation_table(size):
    angles = np.outer(np.arange(16 * TABLE), 0.7 ** np.arange(size // 2))
    return np.float32(np.stack([np.cos(angles), np.sin(angles)], 1))


def poisoned(blocks, kv_heads, size, dtype):
    return jax.tree.map(
        lambda x: jnp.full_like(x, jnp.nan), ragged.KVCache.init(2, blocks, kv_heads, size, dtype)
    )


def by_hand(inputs, spec, size, norms, dtype):
    """Attention of the last of these rows, which stand in logical order."""
    heads = np.float64(inputs).reshape(len(inputs), -1, size)
    q, (k, v) = heads[:, : spec.q_heads], np.split(heads[:, spec.q_heads :], 2, 1)
    cos, sin = rotation_table(size)[: len(inputs), :, None].swapaxes(0, 1)

    def rotated(x, which):
        x = x if norms is None else x / np.sqrt((x**2).mean(-1, keepdims=True)) * norms[which]
        a, b = np.split(x, 2, -1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    q, k, v = (
        np.float64(x.astype(dtype))[-spec.window :] for x in (rotated(q, 0), rotated(k, 1), v)
    )
    k, v = (np.repeat(x, spec.q_heads // x.shape[1], 1) for x in (k, v))
    scores = np.einsum("hd,khd->hk", q[-1], k) * spec.scale
    weights = np.exp(spec.cap * np.tanh(scores / spec.cap) if spec.cap else scores)
    return np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), v).ravel()


CASES = [
    (jnp.bfloat16, 3, 64, ragged.AttentionSpec(9, 0.125), False),
    (jnp.float16, 2, 24, ragged.AttentionSpec(2, 0.2, window=37), True),
    (jnp.float32, 1, 80, ragged.AttentionSpec(5, 0.1, cap=2.0, window=3), False),
]


@pytest.mark.parametrize(("dtype", "kv_heads", "size", "spec", "normed"), CASES)
def test_chunks_decodes_and_trees_in_one_batch(isa, rng, dtype, kv_heads, size, spec, normed):
    inputs = np.float32(rng.standard_normal((3, 16 * TABLE, (spec.q_heads + 2 * kv_heads) * size)))
    norms = np.float32(1 + rng.random((2, size))) if normed else None
    tables = np.int32(rng.permutation(3 * TABLE).reshape(3, TABLE))
    parents = np.int32(
        [[-1, *(rng.integers(max(0, j - 6), j) for j in range(1, NODES))] for _ in range(3)]
    )
    none, seen = np.zeros(3, np.int32), np.int32([230, 47, 505])
    n_chunk, n_nodes = np.int32([35, 1, 2]), np.int32([0, 0, NODES])  # both cross a segment
    cache, _ = attend(
        poisoned(3 * TABLE, kv_heads, size, dtype),
        tables,
        none,
        seen,
        none,
        parents,
        inputs,
        norms,
        spec,
    )
    (_, native), (_, defined) = both(
        attend, cache, tables, seen, n_chunk, n_nodes, parents, inputs, norms, spec
    )

    texts = [(i, np.arange(seen[i] + j + 1)) for i in range(3) for j in range(n_chunk[i])]
    texts += [(2, np.r_[:507, 507 + np.array(lineage(parents[2], node))]) for node in range(NODES)]
    expected = np.array([by_hand(inputs[i, rows], spec, size, norms, dtype) for i, rows in texts])
    # Weights are off by an ulp or two of the dtype, and they average values of up to about 4.
    tolerance = 8 * max(float(jnp.finfo(dtype).eps), 1e-6)
    np.testing.assert_allclose(native[: len(texts)], expected, atol=tolerance)
    np.testing.assert_allclose(defined[: len(texts)], expected, atol=tolerance)

    # A node gets the very bits that its path would get as a plain prompt.
    for row in len(texts) - 1, len(texts) - 7, len(texts) - NODES:
        path = texts[row][1]
        straight = inputs.copy()
        straight[0, : len(path)] = inputs[2, path]
        _, alone = attend(
            cache, tables, none, np.int32([len(path), 0, 0]), none, parents, straight, norms, spec
        )
        np.testing.assert_array_equal(np.asarray(alone)[len(path) - 1], native[row])
