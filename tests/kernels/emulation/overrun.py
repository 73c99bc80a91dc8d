"""Not a test that should pass: test_cuda.py runs it to see the emulation catch the overrun."""

import jax
import numpy as np

from jax_spec.kernels import native


def test_a_kernel_writes_one_element_too_many():
    """`build_atoms` fills as many cells of each field as the first has."""
    fields = [jax.ShapeDtypeStruct((size,), np.int32) for size in (16, 16, 15, 16, 16, 16)]
    scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in (np.int32, bool)]
    build = jax.ffi.ffi_call(native.PREFIX + "build_atoms", fields + scalars)
    jax.block_until_ready(build(np.int32([1]), np.int32([0]), *np.int32([4, 4, 16])))
