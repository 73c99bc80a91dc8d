"""What a step costs by its row count, from which the size of the trees follows."""

import jax.numpy as jnp
import numpy as np

from jax_spec import kernels
from jax_spec.drafters import Drafter
from jax_spec.engine.capacity import weight_bytes
from jax_spec.engine.runner import Shape
from jax_spec.kernels.native import cpu
from jax_spec.models import Decoder
from jax_spec.speculate import Costs

# Rows whose arithmetic takes as long as streaming the weights once.
FREE_ROWS = {"portable": 2, "avx2": 5, "avx512": 8, "avx512_bf16": 14}
DRAFT_OVERHEAD = 1.3  # small matrices stream less well


def estimate(model: Decoder, drafter: Drafter, shape: Shape) -> Costs:
    free = FREE_ROWS[cpu.instruction_set()] if kernels.on_cpu_path() else 128
    rows = np.arange(shape.token_budget + 8)
    return Costs(
        jnp.float32((1 + (rows / free) ** 4) ** 0.25 + 0.005 * rows),
        jnp.float32(DRAFT_OVERHEAD * weight_bytes(drafter) / weight_bytes(model)),
    )
