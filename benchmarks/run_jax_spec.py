"""jax_spec through its public API, with its defaults, and the machine's limits by its probes."""

import os
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp

from benchmarks.baselines import PromptLookup, TokenRecycling
from benchmarks.machine import Limits
from benchmarks.timing import Emit, System, Workload
from jax_spec import Engine, SamplingParams
from jax_spec.kernels import probe


def fresh_engine(model: str | Path, **options: Any) -> Engine:
    """With costs that are measured now. It reads every prompt anew, as the peers do."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, XDG_CACHE_HOME=folder):
        return Engine.from_pretrained(model, prefix_caching=False, **options)


def load(workload: Workload, draft: str | None, tree_size: int | None = None) -> System:
    baselines = {"prompt-lookup": PromptLookup(), "recycling": TokenRecycling()}
    engine = fresh_engine(workload.folder, draft=baselines.get(draft, draft), tree_size=tree_size)
    params = SamplingParams(temperature=0, max_tokens=workload.max_tokens)

    def generate(prompt: list[int], emit: Emit) -> None:
        for piece in engine.stream(prompt, params):
            emit(piece.token_ids, piece.steps)

    return System(generate, f"jax_spec {version('jax_spec')}, jax {jax.__version__}")


def limits() -> Limits:
    return Limits(bandwidth=probe.memory_bandwidth(), flops=probe.peak_flops(jnp.bfloat16))
