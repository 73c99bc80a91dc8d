import jax.numpy as jnp
import numpy as np
import pytest
from support import both, log_softmax

from jax_spec.kernels.experts import choose_experts, mix_experts
from jax_spec.kernels.linear import Gate
from jax_spec.models.linear import Dense, grouped, linear


@pytest.mark.parametrize("renormalize", [True, False])
def test_the_router_chooses_the_best_and_never_for_padding(isa, rng, renormalize):
    logits = np.float32(rng.standard_normal((9, 70)))
    best = np.argsort(-logits, 1)[:7, :5]
    top = np.take_along_axis(log_softmax(logits[:7]), best, 1)
    for chosen, gates in both(choose_experts, logits, np.int32(7), k=5, renormalize=renormalize):
        assert chosen.tolist() == [*best.tolist(), [-1] * 5, [-1] * 5]
        np.testing.assert_allclose(
            gates[:7], np.exp(log_softmax(top) if renormalize else top), rtol=1e-5
        )


@pytest.mark.parametrize(
    ("dtype", "gate", "inputs_per_row"),
    [(jnp.bfloat16, Gate.SILU, 1), (jnp.float16, Gate.NONE, 3), (jnp.float32, Gate.NONE, 1)],
)
def test_each_entry_gets_the_bits_of_its_own_experts_gemm(isa, rng, dtype, gate, inputs_per_row):
    stack = Dense((rng.standard_normal((5, 42, 24)) / 4).astype(dtype), None, gate)
    x = np.float32(rng.standard_normal((40, inputs_per_row, 24)))
    groups = rng.choice([-1, 0, 0, 0, 2, 4, 5], (40, 3)).astype(np.int32)
    entries = np.broadcast_to(x, (40, 3, 24)).reshape(120, 24)
    each = np.array(
        [
            linear(Dense(matrix, None, gate).packed(), entries, np.int32(120))
            for matrix in stack.matrix
        ]
    )
    expected = np.pad(each, [(0, 1), (0, 0), (0, 0)])[groups.ravel(), np.arange(120)].reshape(
        40, 3, -1
    )
    native, defined = both(grouped, stack.packed(), x, groups, np.int32(38))
    np.testing.assert_array_equal(native[:38], expected[:38])
    np.testing.assert_allclose(defined, expected, atol=1e-5)


def test_outputs_are_mixed_by_their_gates(isa, rng):
    outputs, gates, residual = (
        rng.random(shape, np.float32) for shape in [(6, 3, 21), (6, 3), (6, 21)]
    )
    for y in both(mix_experts, outputs, gates, residual, np.int32(6), scale=0.25):
        np.testing.assert_allclose(
            y, np.einsum("rks,rk->rs", outputs, gates) / 4 + residual, rtol=1e-6
        )


def test_a_slim_stack_equals_its_slim_matrices_bit_for_bit(isa, rng):
    matrices = rng.standard_normal((3, 40, 64)).astype(jnp.bfloat16)
    matrices[:, 35, :3] = 1e-9
    stack, x = Dense(matrices).packed().slimmed(), np.float32(rng.standard_normal((20, 1, 64)))
    assert stack.strays is not None
    np.testing.assert_array_equal(stack.dense().matrix, matrices)
    y = grouped(stack, x, np.tile(np.int32([2, 0, 1]), (20, 1)), np.int32(20))
    for choice, matrix in enumerate(matrices[[2, 0, 1]]):
        alone = linear(Dense(matrix).packed().slimmed(), x[:, 0], np.int32(20))
        np.testing.assert_array_equal(y[:, choice], alone)
