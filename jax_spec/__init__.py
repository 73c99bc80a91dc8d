"""Lossless speculative decoding for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jax_spec.decode import SamplingParams
    from jax_spec.engine import Completion, Engine, GenerationError

__all__ = ["Completion", "Engine", "GenerationError", "SamplingParams"]


def __getattr__(name: str) -> Any:
    """Import JAX only once something needs it, so that `jax-spec --help` is instant."""
    if name not in __all__:
        raise AttributeError(f"module 'jax_spec' has no attribute {name!r}")
    return getattr(
        importlib.import_module(
            "jax_spec.decode" if name == "SamplingParams" else "jax_spec.engine"
        ),
        name,
    )
