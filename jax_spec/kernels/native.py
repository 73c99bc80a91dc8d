"""Pairs each plain-JAX definition with the FFI call that replaces it on a platform."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, jaxtyped

P = ParamSpec("P")
R = TypeVar("R")

PREFIX = "jax_spec_"

cpu = importlib.import_module("jax_spec._cpu")
HANDLERS: dict[str, dict[str, Any]] = {"cpu": cpu.handlers()}
with contextlib.suppress(ModuleNotFoundError):  # built only where there is an nvcc
    HANDLERS["CUDA"] = importlib.import_module("jax_spec._cuda").handlers()
for platform, handlers in HANDLERS.items():
    for name, handler in handlers.items():
        jax.ffi.register_ffi_target(PREFIX + name, handler, platform=platform)

_definitions_only = jax.make_user_context(False)
_as_accelerator = jax.make_user_context(False)


def definitions() -> contextlib.AbstractContextManager[None]:
    """Within this context, every kernel is its plain-JAX definition, which can be differentiated."""
    return _definitions_only(True)


def as_accelerator() -> contextlib.AbstractContextManager[None]:
    """Within this context, a CPU builds and runs the very programs that a GPU would."""
    return _as_accelerator(True)


def on_cpu_path() -> bool:
    """Whether to build for the CPU's kernels, whose cost follows the live rows."""
    return jax.default_backend() == "cpu" and not _as_accelerator.value


def instruction_sets() -> list[str]:
    """The instruction sets that this CPU can run, slowest first. The last is the default."""
    return cpu.instruction_sets()


@contextlib.contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Run the CPU kernels of the whole process on another instruction set."""
    names, before = instruction_sets(), cpu.instruction_set()
    if name not in names:
        raise ValueError(f"this CPU runs {', '.join(names)}, not {name!r}")
    cpu.choose_instruction_set(names.index(name))
    try:
        yield
    finally:
        cpu.choose_instruction_set(names.index(before))


def repeat(
    unfinished: Callable[[R], Bool[Array, ""]], body: Callable[[R], R], start: R, most: int
) -> R:
    """Run `body` while `unfinished`, which must turn false within `most` trips.

    A data-dependent loop would stall an accelerator's host, so there all `most` trips run, and
    the spare ones must be harmless.
    """
    if on_cpu_path():
        return lax.while_loop(unfinished, body, start)
    return lax.fori_loop(0, most, lambda _, carry: body(carry), start)


def kernel(*, in_place: int = 0) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Replace the decorated definition by the handler of the same name, wherever there is one.

    Positional parameters are arrays or None, and must fit their annotations, because handlers
    trust shapes. Keyword-only parameters are static, and reach the handler as further scalar
    operands. The first `in_place` results reuse the buffers of the first operands.
    """

    def decorate(definition: Callable[P, R]) -> Callable[P, R]:
        name, signature = definition.__name__, inspect.signature(definition)
        statics = [p.name for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY]
        traced_once = jax.jit(definition, static_argnames=statics)

        @functools.wraps(definition)
        def call(*args: Any, **kwargs: Any) -> R:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            _check_shapes(name, bound)
            defined = functools.partial(traced_once, **bound.kwargs)
            results, structure = jax.tree.flatten(jax.eval_shape(defined, *bound.args))

            def native(*operands: Array | None) -> R:
                arrays = [np.uint8(0) if x is None else x for x in operands]
                scalars = [_scalar(x, signature.parameters[key]) for key, x in bound.kwargs.items()]
                aliases = {i: i for i in range(in_place)}
                handler = jax.ffi.ffi_call(
                    PREFIX + name, results, input_output_aliases=aliases, vmap_method="sequential"
                )
                return structure.unflatten(handler(*arrays, *scalars))

            branches = dict.fromkeys(_platforms(name), native)
            return lax.platform_dependent(*bound.args, default=defined, **branches)

        return jax.jit(call, static_argnames=statics)

    return decorate


def _platforms(name: str) -> list[str]:
    if _definitions_only.value or (_as_accelerator.value and name not in HANDLERS.get("CUDA", ())):
        return []
    return [platform.lower() for platform, handlers in HANDLERS.items() if name in handlers]


def _scalar(value: float, parameter: inspect.Parameter) -> np.generic:
    return np.float32(value) if parameter.annotation is float else np.int32(value)


def _check_shapes(name: str, bound: inspect.BoundArguments) -> None:
    with jaxtyped("context"):  # type: ignore[attr-defined]
        for parameter, value in zip(bound.signature.parameters.values(), bound.args, strict=False):
            if not isinstance(value, parameter.annotation):
                found = value if value is None else jax.typeof(value)
                raise TypeError(f"{name}: {parameter} does not fit the other operands: got {found}")
