"""A pytest plugin that makes the emulated build of the CUDA handlers the CPU's only ones."""

import _cuda
import jax

from jax_spec.kernels import native

native.PREFIX = "emulated_"
native.HANDLERS = {"cpu": _cuda.handlers()}
native.EXPERIMENTAL = {"cpu": _cuda.experimental_handlers()}
for name, handler in (native.HANDLERS["cpu"] | native.EXPERIMENTAL["cpu"]).items():
    jax.ffi.register_ffi_target(native.PREFIX + name, handler, platform="cpu")
