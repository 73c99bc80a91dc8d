"""One module per native op: its plain-JAX definition, and the FFI call that replaces it."""

from jax_spec.kernels.native import (
    as_accelerator,
    definitions,
    experimental,
    instruction_set,
    instruction_sets,
    on_cpu_path,
)

__all__ = [
    "as_accelerator",
    "definitions",
    "experimental",
    "instruction_set",
    "instruction_sets",
    "on_cpu_path",
]
