"""The CUDA kernels that are off by default. test_cuda.py runs this file under emulation."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import both

from jax_spec import kernels
from jax_spec.commands import check
from jax_spec.kernels import attention, native
from jax_spec.kernels.sampling import NO_TOKEN, NOT_A_NUMBER, draw, truncate
from jax_spec.kernels.select import log_sum_exp, top_k

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "gpu" and "cpu" not in native.EXPERIMENTAL, reason="needs a GPU"
)


@pytest.fixture(autouse=True)
def _experimental():
    with kernels.experimental():
        yield


def test_the_check_finds_them_and_passes(capsys):
    check.run()
    assert capsys.readouterr().out.count("experimental, agrees") == 5


MIXED = [(0, 26, 0), (230, 1, 0), (0, 0, 0), (101, 2, 35)]


@pytest.mark.parametrize(
    ("dtype", "heads", "statics"),
    [
        (jnp.bfloat16, (3, 1, 64), {"window": 37}),
        (jnp.bfloat16, (4, 2, 128), {"cap": 2.0}),
        (jnp.bfloat16, (1, 1, 256), {"window": 3}),
        (jnp.float16, (2, 2, 64), {"scale": 1.0}),
        (jnp.float16, (7, 1, 128), {"window": 150, "cap": 30.0}),
        (jnp.float16, (2, 1, 256), {}),
    ],
)
def test_attention_equals_the_definition(rng, dtype, heads, statics):
    case = check.attention_case(rng, MIXED, dtype, heads, **statics)
    assert case.is_native()
    assert case.agrees()


def test_attention_without_a_split(rng, monkeypatch):
    monkeypatch.setattr(attention, "THREAD_BLOCKS", 1)
    assert check.attention_case(rng, [(200, 0, 24), (9, 1, 0)], heads=(2, 1, 128)).agrees()


@pytest.mark.parametrize(("dtype", "size"), [(jnp.float32, 64), (jnp.bfloat16, 80)])
def test_other_heads_are_left_to_the_definition(rng, dtype, size):
    assert not check.attention_case(rng, [(3, 1, 0)], dtype, (2, 1, size)).is_native()


def test_no_index_takes_attention_out_of_bounds(rng):
    """It is for the sanitizer to object."""
    case = check.attention_case(rng, [(70, 0, 9), (20, 1, 0)], heads=(2, 1, 64), window=40)
    wild = np.int32([-(2**31), -1, 0, 1, 9, 10, 25, 81, 2**31 - 1])
    for _ in range(60):
        indices = [
            np.where(rng.random(x.shape) < 0.3, rng.choice(wild, x.shape), x)
            for x in case.operands[3:]
        ]
        replace(case, operands=[*case.operands[:3], *indices])().block_until_ready()


def test_truncation_equals_the_definition(rng):
    settings = [  # spread of the scores, their rounding, temperature, top-k, top-p, min-p
        (3, 9, 0.7, 1, 1, 0),
        (3, 9, 0.7, 40, 0.9, 0),
        (3, 0, 1, 40, 0.63, 0),  # ties at both cuts
        (3, 9, 1, 700, 0.93, 0),  # more than a list holds
        (3, 9, 30, 2000, 1, 0),  # more than there are threads
        (3, 9, 1, 8000, 0.5, 0.01),  # fewer than k are left
        (3, 9, 1e-4, 0, 0.93, 0),
        (3, 9, 1, 0, 1e-8, 0),
        (3, 9, 1, 99999, 1, 1),
        (0.1, 9, 1, 0, 0.31, 0),
        (0, 9, 1, 5, 0.31, 0),  # all tie
    ]
    spread, digits, temperature, k, p, min_p = np.float32(settings * 2).T
    scores = np.float32(rng.standard_normal((len(k), 8301)) * spread[:, None])
    scores[digits == 0] = np.round(scores[digits == 0])
    scores[len(settings) :, 1::2] = -np.inf
    scores[-4, 5], scores[-5] = np.nan, -np.inf
    live = np.arange(len(k)) != len(settings)
    ours, defined = both(truncate, scores, live, temperature, np.int32(k), p, min_p)
    np.testing.assert_allclose(ours, defined, rtol=1e-6)


def test_draws_equal_the_definition_and_name_their_failures(rng):
    scores = np.float32(3 * rng.standard_normal((40, 2003)))
    scores[0], scores[1, 1900], scores[2, 7], scores[4, [5, 600]] = -np.inf, np.nan, np.inf, 99
    scores[5::4, ::2], scores[6::4] = -np.inf, 0
    keys, index = rng.integers(2**32, size=(40, 2), dtype=np.uint32), np.arange(40)
    ours, defined = both(draw, scores, index != 3, index % 4 == 0, keys)
    np.testing.assert_array_equal(ours, defined)
    assert ours[:5].tolist() == [NO_TOKEN, NOT_A_NUMBER, NOT_A_NUMBER, NO_TOKEN, 5]


@pytest.mark.parametrize(
    ("dtype", "vocab", "k"),
    [(jnp.bfloat16, 3001, 1100), (jnp.float16, 5, 8), (jnp.float32, 9000, 20)],
)
def test_log_sum_exp_and_top_k_equal_the_definition(rng, dtype, vocab, k):
    logits = (4 * rng.standard_normal((4, vocab + 3))).astype(dtype)
    rows = np.int32([3, -1, 0, 1, 2])
    logits[:, vocab:], logits[0, 2:], logits[1, 3], logits[2] = np.nan, -np.inf, np.nan, 1
    np.testing.assert_allclose(*both(log_sum_exp, logits, rows, vocab_size=vocab), atol=1e-5)
    np.testing.assert_array_equal(*both(top_k, logits, rows, k=k, vocab_size=vocab))
