"""The four kernels that have a CUDA handler. test_cuda.py runs this file again, under emulation."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import both

from jax_spec import ragged
from jax_spec.kernels.cache import compact_cache
from jax_spec.kernels.outputs import copy_next_step_ids, transpose_log_probs

FIELDS = "seq", "q_start", "q_len", "kv_blocks", "total_extent", "global_q"


def atoms_by_loop(n_tokens, seen, q_block, kv_block):
    atoms, row = [], 0
    for i, (n, h) in enumerate(zip(n_tokens, seen, strict=True)):
        for done in range(0, n, q_block):
            size = min(q_block, n - done)
            atoms.append(
                (i, row + done, size, -(-(h + done + size) // kv_block), h + done + size, h + done)
            )
        row += n
    return atoms


def rows_of(atoms):
    return list(zip(*(getattr(atoms, field).tolist() for field in FIELDS), strict=True))


def test_atoms_of_a_decode_an_idle_sequence_and_a_chunk():
    atoms = ragged.build_atoms([1, 0, 6], [8, 5, 3], q_block=4, kv_block=4, max_atoms=4)
    assert rows_of(atoms) == [(0, 0, 1, 3, 9, 8), (2, 1, 4, 2, 7, 3), (2, 5, 2, 3, 9, 7), (0,) * 6]
    assert (atoms.count, atoms.overflow) == (3, False)


@pytest.mark.parametrize(
    ("sequences", "max_atoms"), [(0, 2), (5, 40), (5, 6), (300, 900), (300, 64)]
)
def test_atoms_equal_a_loop_even_when_too_many_are_needed(rng, sequences, max_atoms):
    for _ in range(4):
        n_tokens, seen = rng.integers(0, 14, sequences), rng.integers(0, 99, sequences)
        expected = atoms_by_loop(n_tokens, seen, 4, 8)
        for atoms in both(
            ragged.build_atoms, n_tokens, seen, q_block=4, kv_block=8, max_atoms=max_atoms
        ):
            assert rows_of(atoms) == (expected + [(0,) * 6] * max_atoms)[:max_atoms]
            assert atoms.count == min(len(expected), max_atoms)
            assert atoms.overflow == (len(expected) > max_atoms)


def test_bad_atom_sizes_are_refused():
    with pytest.raises(ValueError, match="q_block"):
        ragged.build_atoms([1], [0], q_block=0, kv_block=4, max_atoms=1)
    with pytest.raises(TypeError, match="seen_tokens"):
        ragged.build_atoms([1, 2], [0], q_block=4, kv_block=4, max_atoms=2)


def test_output_copies_equal_a_loop_for_any_slots_and_lengths(rng):
    for _ in range(8):
        ids = rng.integers(99, size=(9, 20), dtype=np.int32)
        lengths = rng.integers(-1, 23, 9, dtype=np.int32)
        slots, new = np.int32(rng.permutation(12)[:7] - 1), rng.integers(0, 5, 7, dtype=np.int32)
        tiled, before = rng.random((20, 9), np.float32), rng.random((9, 20), np.float32)
        tokens, after = np.full((7, 4), -1), before.copy()
        for row, slot in enumerate(slots):
            for t in range(new[row] * (0 <= slot < 9)):
                if 0 <= (j := lengths[slot] - new[row] + t) < 20:
                    tokens[row, t], after[slot, j] = ids[slot, j], tiled[j, slot]
        for result in both(copy_next_step_ids, ids, lengths, slots, new, max_new=4):
            np.testing.assert_array_equal(result, tokens)
        for result in both(transpose_log_probs, before, tiled, lengths, slots, new):
            np.testing.assert_array_equal(result, after)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_compaction_reads_every_source_before_it_writes(rng, dtype):
    for _ in range(4):
        pages = rng.standard_normal((2, 9, 3, 16, 2)).astype(dtype)
        tables = np.int32(rng.permutation(9).reshape(3, 3))
        base = rng.integers(0, 28, 3, dtype=np.int32)
        path, expected = np.full((3, 6), -1, np.int32), pages.copy()
        for seq, length in enumerate(rng.integers(0, 7, 3)):
            path[seq, :length] = np.sort(rng.permutation(20)[:length])
            for depth, node in enumerate(path[seq, :length]):
                (to_block, to) = divmod(base[seq] + depth, 16)
                (block, row) = divmod(base[seq] + node, 16)
                expected[:, tables[seq, to_block], :, to] = pages[:, tables[seq, block], :, row]
        for result in both(compact_cache, pages, tables, base, path):
            np.testing.assert_array_equal(result, expected)


def test_compaction_skips_blocks_that_do_not_exist(rng):
    pages = rng.random((1, 2, 1, 16, 4), np.float32)
    tables, base = np.int32([[0, -1], [0, 7], [9, 1], [0, 1]]), np.int32([15, 15, 14, 31])
    for result in both(compact_cache, pages, tables, base, np.int32([[0, 2]] * 4)):
        np.testing.assert_array_equal(result, pages)
