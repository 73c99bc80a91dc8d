"""Where the Engine's programs run: on one device, or on a mesh of one or more processes.

`run` takes a list of operands, one per data replica. It returns at once, with the new state and
a function that waits for the list of results.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P

from jax_spec import kernels
from jax_spec.balance import Placement
from jax_spec.kernels.native import cpu
from jax_spec.models import Config, Decoder, Params, sharding

T = TypeVar("T")
Results = Callable[[], list[Any]]
Program = Callable[..., tuple[Any, Any]]

# A step is hundreds of tiny fusions, which jax 0.10's older CPU emitters compile twice as fast.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None


def _jit(program: Program, function: Program) -> jax.stages.Wrapped:
    return jax.jit(
        functools.update_wrapper(function, program), donate_argnums=1, compiler_options=_OPTIONS
    )


@functools.cache
def jitted(program: Program, **statics: Any) -> jax.stages.Wrapped:
    return _jit(program, functools.partial(program, **statics))


class OneDevice:
    replicas = 1
    axes: sharding.Axes | None = None

    def build(
        self, config: Config, params: Params, max_len: int, placements: Placement | None
    ) -> Decoder:
        return Decoder.build(config, params, max_len)

    def params(self, config: Config, model: Decoder) -> dict[str, jax.Array]:
        return model.params()

    def share(self, tree: T) -> T:
        """Give every device these arrays."""
        return tree

    def agree(self, values: T) -> T:
        """The least of what the processes have."""
        return values

    def run(
        self, program: Program, weights: Any, state: Any, operands: Sequence[Any], **statics: Any
    ) -> tuple[Any, Results]:
        state, result = jitted(program, **statics)(weights, state, *operands[0])
        return state, lambda: [jax.device_get(result)]


class Devices(OneDevice):
    """Each device has a state of its own, stacked on a leading axis. Those of a replica stay equal
    but for their share of the cache, since they compute the same logits."""

    axes: sharding.Axes

    def __init__(self, axes: sharding.Axes) -> None:
        self.axes, self.replicas = axes, axes.size(axes.data)
        self._programs: dict[Any, Program] = {}
        own = kernels.instruction_sets().index(cpu.instruction_set())
        if kernels.on_cpu_path() and self.agree(np.array([own, -own])).sum():
            raise ValueError(
                "these processes have different instruction sets, and would round apart"
            )

    def build(
        self, config: Config, params: Params, max_len: int, placements: Placement | None
    ) -> Decoder:
        return sharding.shard(self.axes, config, params, max_len, placements)

    def params(self, config: Config, model: Decoder) -> dict[str, jax.Array]:
        return sharding.gather(self.axes, config, model)

    def share(self, tree: T) -> T:
        return self.axes.replicate(tree)

    def agree(self, values: T) -> T:
        return jax.tree.map(lambda each: each.min(0), multihost_utils.process_allgather(values))

    def run(
        self, program: Program, weights: Any, state: Any, operands: Sequence[Any], **statics: Any
    ) -> tuple[Any, Results]:
        key = program, *statics.items()
        if key not in self._programs:
            self._programs[key] = self._spread(program, sharding.specs_of(weights), statics)
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *operands)
        state, results = self._programs[key](weights, state, stacked)

        def fetch() -> list[Any]:
            leaves, structure = jax.tree.flatten(jax.device_get(results))
            return [
                jax.tree.unflatten(structure, [x[i] for x in leaves]) for i in range(self.replicas)
            ]

        return state, fetch

    def _spread(self, program: Program, weight_specs: Any, statics: dict[str, Any]) -> Program:
        data, everywhere = self.axes.data, P(self.axes.mesh.axis_names)

        def on_device(weights: Any, state: Any, operands: Any) -> tuple[Any, Any]:
            state, operands = jax.tree.map(lambda leaf: leaf[0], (state, operands))
            state, result = jax.tree.map(
                lambda leaf: leaf[None], program(weights, state, *operands, **statics)
            )
            return state, lax.all_gather(result, data, tiled=True) if data else result

        spread = self.axes.map(on_device, (weight_specs, everywhere, P(data)), (everywhere, P()))
        return _jit(program, lambda weights, state, operands: spread(weights, state, operands))
