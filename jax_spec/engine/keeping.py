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
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from jax_spec.engine import saved
from jax_spec.engine.devices import OneDevice, Program, Results, jitted
from jax_spec.kernels.native import on_cpu_path


def _describe(program: Program, statics: dict[str, Any], arguments: Sequence[Any]) -> str:
    """All that a program follows from. The user's own code is not in it, and so not allowed."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    code = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    settings = on_cpu_path(), jax.config.values, os.environ.get("XLA_FLAGS")
    leaves, structure = jax.tree.flatten(arguments)
    text = repr((code, settings, program, statics, structure, [*map(jax.typeof, leaves)]))
    return re.sub(r" at 0x\w+", "", text)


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
        compiled = jitted(program, **statics).lower(*arguments).compile()
        saved.keep(path, pickle.dumps(serialize(compiled)))
        return compiled
