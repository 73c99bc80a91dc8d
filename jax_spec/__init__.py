"""Lossless speculative decoding for JAX."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jax_spec.decode import SamplingParams
    from jax_spec.engine import Completion, Engine, GenerationError

# Run from a clone, these sources hide the installed package, which has the compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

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
