"""A pytest plugin that sends every FFI call to the emulated build of the CUDA handlers."""

import _cuda
import jax

from jax_spec.kernels import native

native.PREFIX = "emulated_"
for name, handler in _cuda.handlers().items():
    jax.ffi.register_ffi_target(native.PREFIX + name, handler, platform="cpu")
