"""The plain-JAX attention and truncation, in the form that an accelerator runs them."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jax_spec import kernels
from jax_spec.commands.check import attention_case
from jax_spec.kernels import attention, sampling

MIXED = [(0, 30, 0), (700, 1, 0), (2900, 1, 0), (0, 0, 0), (250, 2, 40)]


def on_the_cpu_kernel(case):
    return np.asarray(
        replace(case, operands=jax.device_put(case.operands, jax.devices("cpu")[0]))()
    )


def as_on_an_accelerator(case):
    with kernels.as_accelerator():
        return np.asarray(case())


@pytest.mark.parametrize(("sweep_bytes", "window"), [(2**31, 0), (2**19, 300)])
def test_attention_is_the_same_in_one_trip_or_in_many(rng, monkeypatch, sweep_bytes, window):
    monkeypatch.setattr(attention, "SWEEP_BYTES", sweep_bytes)
    case = attention_case(rng, MIXED, heads=(4, 2, 32), window=window)
    np.testing.assert_allclose(
        as_on_an_accelerator(case), on_the_cpu_kernel(case), atol=case.tolerance
    )


def test_one_requests_nan_reaches_no_other(rng):
    case = attention_case(rng, [(20, 1, 0), (20, 1, 0), (20, 1, 0)], heads=(1, 1, 16))
    _, keys, values, tables, *_ = case.operands
    keys[:, tables[0, 0]], values[:, tables[1, 0], :, 3, 5] = np.nan, np.inf
    assert np.isfinite(as_on_an_accelerator(case)).all(1).tolist() == [False, False, True]


def test_neither_loops_nor_sorts(rng):
    case, rows = attention_case(rng, MIXED, heads=(4, 2, 32)), np.ones(3, np.float32)
    cut = np.ones((3, 99), np.float32), rows > 0, rows, np.int32(rows), rows, rows
    with kernels.as_accelerator():
        for traced in (
            case.kernel.trace(*case.operands, **case.statics),
            sampling.truncate.trace(*cut),
        ):
            text = traced.lower(lowering_platforms=("cuda",)).as_text()
            assert "stablehlo.case" in text
            assert "stablehlo.while" not in text
            assert "stablehlo.sort" not in text
