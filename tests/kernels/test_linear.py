import jax.numpy as jnp
import numpy as np
import pytest
from support import both

from jax_spec.kernels import probe
from jax_spec.kernels.linear import Gate
from jax_spec.kernels.norm import rms_norm
from jax_spec.kernels.slim import slim
from jax_spec.models.linear import Dense, embed, linear

DTYPES = [jnp.bfloat16, jnp.float16, jnp.float32]
EPS = 2.0**-24


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(70, 37), (96, 256)])
def test_gemm_is_within_rounding_of_float64_at_any_row_count(isa, rng, dtype, outputs, inputs):
    matrix, x = normal(rng, outputs, inputs, dtype=dtype), normal(rng, 530, inputs)
    x[:, 0] *= 1e-6  # subnormal in f16
    weight, wide, rounded = Dense(matrix).packed(), np.float64(matrix), np.float64(x.astype(dtype))
    # Each of the n additions errs by at most eps of a partial sum, which sum |x w| bounds.
    bound = inputs * EPS * (np.abs(rounded) @ np.abs(wide).T)
    results = both(linear, weight, x, np.int32(530))
    for y in results:
        np.testing.assert_array_less(np.abs(y - rounded @ wide.T), bound)
    for live in [*range(1, 27), 100]:
        shifted = linear(weight, np.roll(x, -3, 0), np.int32(live))
        np.testing.assert_array_equal(np.asarray(shifted)[:live], results[0][3 : 3 + live])


@pytest.mark.parametrize(("gate", "cap"), [(Gate.NONE, 3.0), (Gate.SILU, 0.0), (Gate.GELU, 0.0)])
def test_fused_epilogues_equal_the_definition_and_the_dense_weight(isa, rng, gate, cap):
    dense = Dense(normal(rng, 42, 24) / 3, normal(rng, 42), gate)
    x, live = normal(rng, 9, 24) * np.float32(np.logspace(-3, 1, 9))[:, None], np.int32(9)
    options = {"residual": normal(rng, 9, 21 if gate else 42), "scale": 0.5, "cap": cap}
    for y in both(linear, dense.packed(), x, live, **options):
        np.testing.assert_allclose(y, linear(dense, x, live, **options), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gate", [Gate.NONE, Gate.SILU])
def test_packing_is_undone_exactly(rng, dtype, gate):
    dense = Dense(normal(rng, 50, 19, dtype=dtype), normal(rng, 50), gate)
    restored = dense.packed().dense()
    np.testing.assert_array_equal(restored.matrix, dense.matrix)
    np.testing.assert_array_equal(restored.bias, dense.bias)


@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding_reads_rows_of_the_panels(isa, rng, dtype):
    matrix, tokens = normal(rng, 70, 37, dtype=dtype), np.int32([69, 0, 33, 15, 16])
    matrix[0, :3] = [np.inf, 6e-8, -65000]
    for rows in both(embed, Dense(matrix).packed(), tokens, np.int32(5), 2.0):
        np.testing.assert_array_equal(rows, np.float32(matrix[tokens]) * 2)


def test_int8_weights_keep_outliers_and_never_overflow(isa, rng):
    matrix, x = normal(rng, 40, 1000), normal(rng, 15, 1000)
    x[0, 5], x[1], x[2], matrix[3] = 3e3, 7.0, 0.0, 1.0
    weight = Dense(matrix).quantized()
    stored = np.float64(weight.dense().matrix)
    np.testing.assert_array_less(
        np.abs(stored - matrix) * 254, np.abs(matrix).max(1, keepdims=True) + 0 * matrix + 1e-3
    )
    unit = np.maximum(np.abs(x).max(1) / 32767, np.abs(x).sum(1) * 2**-23)
    for y in both(linear, weight, x, np.int32(15)):
        np.testing.assert_array_less(
            np.abs(y - x @ stored.T), np.outer(unit, np.abs(stored).sum(1)) / 2 + 1e-9
        )
    for rows in both(embed, weight, np.int32([3, 39]), np.int32(2)):
        np.testing.assert_allclose(rows, stored[[3, 39]], rtol=1e-6)


@pytest.mark.parametrize("size", [5, 64, 100])
def test_rms_norm(isa, rng, size):
    x, scale, rows = normal(rng, 7, size), normal(rng, size), np.int32([6, 0, 0])
    expected = x / np.sqrt(np.mean(np.float64(x) ** 2, 1, keepdims=True) + 1e-5) * scale
    for y in both(rms_norm, x, scale, rows, None, np.int32(3), eps=1e-5):
        np.testing.assert_allclose(y, expected[rows], rtol=(size + 4) * EPS)
    for y in both(rms_norm, x, scale, None, x, np.int32(7), eps=1e-5):
        np.testing.assert_allclose(y, expected + x, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_probes_do_the_work_that_they_count(isa, rng, dtype):
    words = rng.integers(2**32, size=(3, 256), dtype=np.uint32)
    np.testing.assert_array_equal(*both(probe.read_memory, words, streams=4))
    np.testing.assert_array_equal(
        *both(probe.multiply_registers, np.array([1, -2, 0.5], dtype), repeats=768 * 4)
    )


def test_operands_that_do_not_fit_never_reach_a_handler(rng):
    weight = Dense(normal(rng, 32, 16)).packed()
    with pytest.raises(TypeError, match="need panels"):
        linear(weight, normal(rng, 2, 64), np.int32(2))
    with pytest.raises(TypeError, match="residual"):
        linear(weight, normal(rng, 2, 16), np.int32(2), residual=normal(rng, 1, 32))


def awkward_bf16(rng, outputs, inputs):
    """Ordinary weights, and each kind that twelve bits cannot hold by themselves."""
    matrix = normal(rng, outputs, inputs) * 2.0 ** rng.integers(-20, 9, (outputs, 1))
    matrix[0, :5] = [0, -0.0, 1e-39, -1e-30, 1e-12]
    matrix[33], matrix[34], matrix[35] = 0, -0.0, np.sign(matrix[35]) * 2.0**-120
    matrix[36, 7] *= 50
    return matrix.astype(jnp.bfloat16)


@pytest.mark.parametrize("gate", [Gate.NONE, Gate.SILU])
def test_slim_weights_keep_every_bit(isa, rng, gate):
    dense = Dense(awkward_bf16(rng, 70, 528), None, gate)
    weight = dense.packed().slimmed()
    assert weight.panels.nbytes == 0.75 * dense.packed().panels.nbytes
    assert (weight.strays[..., 0] >= 0).sum() >= 5
    restored = np.asarray(weight.dense().matrix)
    np.testing.assert_array_equal(restored.view(np.uint16), dense.matrix.view(np.uint16))
    for native, defined in zip(*both(slim, dense.packed().panels), strict=True):
        np.testing.assert_array_equal(native, defined)


def test_slim_weights_multiply_and_embed_as_the_plain_ones(isa, rng):
    matrix, x = awkward_bf16(rng, 70, 528), normal(rng, 30, 528)
    x[0], x[0, :5] = 0, [1, 1, 0, 1, 2**20]  # this row meets little but strays
    weight, wide = Dense(matrix).packed().slimmed(), np.float64(matrix)
    rounded, y = np.float64(x.astype(jnp.bfloat16)), np.asarray(linear(weight, x, np.int32(30)))
    stored = np.maximum(np.abs(wide), 2.0**-15 * np.abs(wide).max(1, keepdims=True))
    bound = 528 * EPS * (np.abs(rounded) @ stored.T) + 1e-37
    np.testing.assert_array_less(np.abs(y - rounded @ wide.T), bound)
    for live in range(1, 27):
        shifted = linear(weight, np.roll(x, -3, 0), np.int32(live))
        np.testing.assert_array_equal(np.asarray(shifted)[:live], y[3 : 3 + live])
    for rows in both(embed, weight, np.arange(70, dtype=np.int32), np.int32(70)):
        np.testing.assert_allclose(rows, np.float32(matrix), rtol=0, atol=1e-38)


@pytest.mark.parametrize("misfit", [np.inf, np.nan, 1e30])
def test_weights_that_do_not_fit_twelve_bits_stay_as_they_are(isa, rng, misfit):
    matrix = normal(rng, 64, 64, dtype=jnp.bfloat16)
    matrix[40, 3] = misfit
    assert Dense(matrix).packed().slimmed().panels.dtype == jnp.bfloat16
