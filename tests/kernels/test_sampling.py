import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_frequencies, both, log_softmax

from jax_spec.kernels import noise
from jax_spec.kernels.penalties import penalize
from jax_spec.kernels.sampling import NO_TOKEN, NOT_A_NUMBER, draw, truncate
from jax_spec.kernels.select import log_sum_exp, top_k


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("vocab", [5, 3001])
def test_log_sum_exp_and_top_k_ignore_padding(isa, rng, dtype, vocab):
    logits, rows = (4 * rng.standard_normal((4, vocab + 3))).astype(dtype), np.int32([3, -1, 0, 1])
    logits[:, vocab:], logits[0, 2:] = np.nan, -np.inf
    wide = np.float64(logits[rows, :vocab])
    for totals in both(log_sum_exp, logits, rows, vocab_size=vocab):
        np.testing.assert_allclose(
            totals, np.where(rows >= 0, wide[:, 0] - log_softmax(wide)[:, 0], 0), atol=1e-5
        )
    order = np.argsort(-wide, 1, kind="stable")[:, :8]
    expected = np.where(
        (np.take_along_axis(wide, order, 1) > -np.inf) & (rows >= 0)[:, None], order, -1
    )
    (values, tokens), defined = both(top_k, logits, rows, k=8, vocab_size=vocab)
    np.testing.assert_array_equal(tokens[:, :vocab], expected)
    np.testing.assert_array_equal([values, tokens], defined)


def kept_by_sorting(scores, temperature, k, p, min_p):
    z = np.float64((scores - scores.max()) / temperature)
    z[np.exp(z) < min_p] = -np.inf
    if 0 < k < len(z):
        z[z < np.sort(z)[-k]] = -np.inf
    order = np.argsort(-z, kind="stable")
    probs = np.exp(log_softmax(z[order]))
    return set(order[(z[order] > -np.inf) & ((np.cumsum(probs) - probs < p) | (p >= 1))])


@pytest.mark.parametrize("vocab", [7, 2050])
def test_truncation_keeps_what_a_sort_would(isa, rng, vocab):
    n = 120
    scores = np.float32(rng.standard_normal((n, vocab)) * rng.choice([0.1, 3], (n, 1)))
    scores[::3] = np.round(scores[::3])  # ties
    scores[1::7, 1::2] = -np.inf
    temperature = np.float32(rng.choice([1e-4, 0.7, 30], n))
    k = np.int32(rng.choice([0, 0, 1, 5, 300, 5000], n))
    p = np.float32(rng.choice([1, 1e-8, 0.31, 0.93], n))
    min_p = np.float32(rng.choice([0, 0, 0.05, 1], n))
    live = np.arange(n) > 0
    native, defined = both(truncate, scores, live, temperature, k, p, min_p)
    np.testing.assert_allclose(native, defined, rtol=1e-6)
    np.testing.assert_array_equal(native[0], scores[0])
    for i in range(1, n):
        assert set(np.flatnonzero(native[i] > -np.inf)) == kept_by_sorting(
            scores[i], temperature[i], k[i], p[i], min_p[i]
        )


def keys_by_position(count, seed=1):
    return noise.fold(jnp.asarray(noise.stream_key(seed)), jnp.arange(count))


def test_draws_equal_the_definition_and_name_their_failures(isa, rng):
    scores = np.float32(3 * rng.standard_normal((200, 1003)))
    scores[0] = -np.inf
    scores[1, 900] = np.nan
    scores[2, 7] = np.inf
    scores[4, [5, 600]] = 99
    scores[5::4, ::2] = -np.inf
    native, defined = both(
        draw, scores, np.arange(200) != 3, np.arange(200) % 4 == 0, keys_by_position(200)
    )
    np.testing.assert_array_equal(native, defined)
    assert native[:5].tolist() == [NO_TOKEN, NOT_A_NUMBER, NOT_A_NUMBER, NO_TOKEN, 5]


def test_draws_follow_the_distribution_and_are_independent(rng):
    n, scores = 40_000, np.float32(rng.standard_normal(20))
    live, greedy, probs = np.ones(n, bool), np.zeros(n, bool), np.exp(log_softmax(scores))
    first, second = (
        np.asarray(draw(np.tile(scores, (n, 1)), live, greedy, keys_by_position(n, seed)))
        for seed in (1, 2)
    )
    assert_frequencies(first, probs)
    assert_frequencies(first[::2] * 20 + first[1::2], np.outer(probs, probs))
    assert_frequencies(first * 20 + second, np.outer(probs, probs))


def test_penalties_equal_the_definition(isa, rng):
    n, vocab = 40, 21
    logits = rng.standard_normal((n, vocab + 2)).astype(jnp.bfloat16)
    ids = rng.integers(0, 4, (n, 30), dtype=np.int32)
    lengths = rng.integers(0, 31, n, dtype=np.int32)
    rows, slots = np.int32([rng.permutation(n), rng.permutation(n)])
    penalties = np.float32(
        [rng.choice([1, 1.5], n), rng.choice([0, -0.5], n), rng.choice([0, 0.25], n)]
    )
    edits = (
        rng.integers(-1, vocab + 1, (n, 3), dtype=np.int32),
        np.float32(rng.choice([2, -np.inf], (n, 3))),
    )
    operands = (
        logits,
        rows,
        ids,
        slots,
        lengths,
        lengths // 3,
        *penalties,
        rng.integers(0, 5, n, dtype=np.int32),
        *edits,
    )
    np.testing.assert_allclose(*both(penalize, *operands, vocab_size=vocab), atol=1e-6)
