"""Keeps the Engine's programs on disk. JAX's own cache spares only the compiler, and tracing a step
takes as long again."""

import contextlib
import hashlib
import os
import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from jax_spec.engine import saved
from jax_spec.engine.devices import OneDevice, Program, Results, jitted

# Read at import, because the files may change under a process that goes on with the old code.
_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_CODE = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()


def _describe(program: Program, statics: dict[str, Any], arguments: Sequence[Any]) -> str:
    """All that a program follows from. The user's own code is not in it, and so not allowed."""
    settings = jax.config.values, os.environ.get("XLA_FLAGS")
    leaves, structure = jax.tree.flatten(arguments)
    text = repr((_CODE, settings, program, statics, structure, [*map(jax.typeof, leaves)]))
    return re.sub(r" at 0x\w+", "", text)


def _compile_afresh(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """A program that comes out of JAX's own cache would be serialised without its machine code."""

    def use_cache(enabled: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()

    before = jax.config.values["jax_enable_compilation_cache"]
    use_cache(False)
    try:
        return lowered.compile()
    finally:
        use_cache(before)


class KeepingDevice(OneDevice):
    def __init__(self) -> None:
        self._programs: dict[Any, Any] = {}

    def run(
        self, program: Program, weights: Any, state: Any, operands: Sequence[Any], **statics: Any
    ) -> tuple[Any, Results]:
        arguments = weights, state, *operands[0]
        shapes = map(np.shape, jax.tree.leaves(operands))
        key = program, jax.tree.structure(arguments), *statics.items(), *shapes
        if key not in self._programs:
            self._programs[key] = self._load(program, statics, arguments)
        state, result = self._programs[key](*arguments)
        return state, lambda: [jax.device_get(result)]

    def _load(self, program: Program, statics: dict[str, Any], arguments: Sequence[Any]) -> Any:
        path = saved.file_for("programs", _describe(program, statics, arguments))
        with contextlib.suppress(Exception):  # a damaged file can raise anything
            code, inputs, outputs = pickle.loads(path.read_bytes())
            return deserialize_and_load(
                code, inputs, outputs, execution_devices=jax.local_devices()[:1]
            )
        compiled = _compile_afresh(jitted.__wrapped__(program, **statics).lower(*arguments))
        with contextlib.suppress(ValueError, jax.errors.JaxRuntimeError):  # not every back end can
            saved.keep(path, pickle.dumps(serialize(compiled)))
        return compiled
