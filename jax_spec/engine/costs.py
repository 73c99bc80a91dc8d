"""What a step costs by its row count, from which the size of the trees follows."""

import jax.numpy as jnp
import numpy as np

from jax_spec import kernels
from jax_spec.drafters import Drafter
from jax_spec.engine.capacity import active_bytes
from jax_spec.kernels.native import cpu
from jax_spec.models import Config
from jax_spec.models.tensors import expert_parameter_count, parameter_count
from jax_spec.speculate import Costs

# Rows whose arithmetic takes as long as streaming 16-bit weights once.
FREE_ROWS = {"portable": 1.5, "avx2": 5, "avx512": 9, "avx512_bf16": 17, "accelerator": 128}
ROW_OVERHEAD = 0.1  # attention and sampling, relative to a row's share of the GEMM
DRAFT_OVERHEAD = 1.3  # small matrices stream less well


def estimate(config: Config, drafter: Drafter, token_budget: int) -> Costs:
    """A roofline. More rows wake more experts, whose weights must then be streamed too."""
    machine = cpu.instruction_set() if kernels.on_cpu_path() else "accelerator"
    if machine == "avx512_bf16" and config.dtype != "bfloat16":
        machine = "avx512"
    rows, sparse = (
        np.arange(token_budget + 8),
        expert_parameter_count(config) / parameter_count(config),
    )
    asleep = 1 - config.top_k / max(config.experts, 1)
    active, free = 1 - sparse * asleep, FREE_ROWS[machine] * jnp.dtype(config.dtype).itemsize / 2
    memory, arithmetic = 1 - sparse * asleep ** np.maximum(rows, 1), active * rows / free
    step = (memory**6 + arithmetic**6) ** (1 / 6) + ROW_OVERHEAD * arithmetic
    output = config.vocab_size * config.hidden_size * jnp.dtype(config.dtype).itemsize
    share = DRAFT_OVERHEAD * drafter.bytes_per_pass(output) / active_bytes(config)
    return Costs(jnp.float32(step), jnp.float32(share), int((arithmetic < 3 * memory).sum()))
