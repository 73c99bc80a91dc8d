import jax
import numpy as np
import pytest

from jax_spec.workspace import Failure, Workspace


def test_the_slot_freed_last_is_allocated_first():
    pool, first = Workspace.init(6).allocate(3)
    pool, second = pool.allocate(2, np.array([2, 1]))
    pool, third = pool.free(np.array([5, 2, 3])).allocate(2)
    assert [first.tolist(), second.tolist(), third.tolist()] == [[5, 4, 3], [2, 1], [3, 5]]
    pool.check()


def test_random_operations_agree_with_a_python_pool(rng):
    allocate, free = jax.jit(Workspace.allocate), jax.jit(Workspace.free)
    pool, stack, counts, failures = Workspace.init(10), list(range(10)), {}, set()
    for _ in range(800):
        before = pool
        if rng.random() < 0.4:
            wanted, initial = rng.random(4) < 0.6, rng.choice([0, 1, 1, 1, 1, 1, 1, 2, 2, 3], 4)
            pool, slots = allocate(pool, wanted, initial)
            failure = (
                Failure.EXHAUSTED
                if wanted.sum() > len(stack)
                else Failure.BAD_COUNT * (0 in initial[wanted])
            )
            expected = [stack.pop() if want and not failure else -1 for want in wanted]
            counts |= {
                slot: count for slot, count in zip(expected, initial, strict=True) if slot >= 0
            }
            assert slots.tolist() == expected
        else:
            listed = rng.choice([*counts, *counts, -1, -1, rng.integers(-2, 12)], 3).tolist()
            pool = free(pool, np.array(listed))
            failure = Failure.DOUBLE_FREE * any(
                listed.count(s) > counts.get(s, 0) for s in listed if s != -1
            )
            for slot in (s for s in listed if s != -1 and not failure):
                counts[slot] -= 1
                if not counts[slot]:
                    stack.append(slot)
                    del counts[slot]
        assert pool.status == failure
        assert pool.stack.tolist()[: pool.available] == stack
        assert pool.counts.tolist() == [counts.get(slot, 0) for slot in range(10)]
        failures.add(failure)
        pool = before if failure else pool
    assert failures == set(Failure)


def test_rows_come_back_and_padding_touches_nothing(rng):
    probs, hidden = rng.random((3, 5), np.float32), rng.random((3, 2), np.float32)
    pool, slots = Workspace.init(2, vocab_size=5, hidden_size=2).allocate(
        np.array([True, True, False])
    )
    pool = pool.scatter_probs(slots, probs).scatter_hidden(slots, hidden)
    np.testing.assert_array_equal(pool.gather_probs(slots), probs * [[1], [1], [0]])
    np.testing.assert_array_equal(pool.gather_hidden(slots[::-1]), hidden[::-1] * [[0], [1], [1]])


def test_the_first_failure_is_raised_at_the_edge():
    pool, _ = Workspace.init(2).allocate(3)
    with pytest.raises(RuntimeError, match="ran out of slots"):
        pool.free(np.array([0])).check()
