"""jax_spec through its public API, with its defaults, and the machine's limits by its probes."""

from importlib.metadata import version

import jax
import jax.numpy as jnp

from benchmarks.baselines import PromptLookup, TokenRecycling
from benchmarks.machine import Limits
from benchmarks.timing import Emit, Result, Workload, measure
from jax_spec import Engine, SamplingParams
from jax_spec.kernels import probe


def run(workload: Workload, draft: str | None, tree_size: int | None = None) -> Result:
    baselines = {"prompt-lookup": PromptLookup(), "recycling": TokenRecycling()}
    # The peers read the chat template's opening anew for each prompt, so we do too.
    engine = Engine.from_pretrained(
        workload.folder,
        draft=baselines.get(draft, draft),
        tree_size=tree_size,
        prefix_caching=False,
    )
    params = SamplingParams(temperature=0, max_tokens=workload.max_tokens)

    def generate(prompt: list[int], emit: Emit) -> None:
        for piece in engine.stream(prompt, params):
            emit(piece.token_ids, piece.steps)

    return measure(generate, workload, f"jax_spec {version('jax_spec')}, jax {jax.__version__}")


def limits() -> Limits:
    return Limits(bandwidth=probe.memory_bandwidth(), flops=probe.peak_flops(jnp.bfloat16))
