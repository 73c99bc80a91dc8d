"""Pairs each plain-JAX definition with the FFI call that replaces it on a platform."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, jaxtyped

P = ParamSpec("P")
R = TypeVar("R")
Scratch = Sequence[jax.ShapeDtypeStruct]

PREFIX = "jax_spec_"

cpu = importlib.import_module("jax_spec._cpu")
HANDLERS: dict[str, dict[str, Any]] = {"cpu": cpu.handlers()}
EXPERIMENTAL: dict[str, dict[str, Any]] = {}
with contextlib.suppress(ModuleNotFoundError):  # built only where there is an nvcc
    cuda = importlib.import_module("jax_spec._cuda")
    HANDLERS["CUDA"], EXPERIMENTAL["CUDA"] = cuda.handlers(), cuda.experimental_handlers()
for platform, handlers in [*HANDLERS.items(), *EXPERIMENTAL.items()]:
    for name, handler in handlers.items():
        jax.ffi.register_ffi_target(PREFIX + name, handler, platform=platform)

_definitions_only = jax.make_user_context(False)
_as_accelerator = jax.make_user_context(False)
_experimental = jax.make_user_context(False)


def definitions() -> contextlib.AbstractContextManager[None]:
    """Within this context, every kernel is its plain-JAX definition, and so differentiable."""
    return _definitions_only(True)


def as_accelerator() -> contextlib.AbstractContextManager[None]:
    """Within this context, a CPU builds and runs the very programs that a GPU would."""
    return _as_accelerator(True)


def experimental(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Within this context, a GPU uses the CUDA kernels that no real one has yet proved."""
    return _experimental(enabled)


def on_cpu_path() -> bool:
    """Whether to build for the CPU's kernels, whose cost follows the live rows."""
    return jax.default_backend() == "cpu" and not _as_accelerator.value


def modes() -> tuple[bool, ...]:
    """Which of the contexts above hold. They change what is traced, unseen by `jax.config`."""
    return _definitions_only.value, _as_accelerator.value, _experimental.value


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


def when(needed: Bool[Array, ""], body: Callable[[R], R], start: R) -> R:
    """Skip a harmless `body` where it is not needed, as `repeat` does. Into a `cond`, XLA may copy
    what `body` updates in place."""
    return repeat(
        lambda carry: carry[0], lambda carry: (jnp.bool_(False), body(carry[1])), (needed, start), 1
    )[1]


def kernel(
    *, in_place: int = 0, scratch: Callable[..., Scratch | None] = lambda **_: ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Replace the decorated definition by the handler of the same name, wherever there is one.

    Positional parameters are arrays or None, and must fit their annotations, because handlers
    trust shapes. Keyword-only parameters are static, and reach the handler as further scalar
    operands. The first `in_place` results reuse the buffers of the first operands.

    An experimental handler gets the static parameters as attributes instead. `scratch` takes all
    parameters by name, and gives that handler's further results, or None if it cannot serve them.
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
            scalars = [_scalar(x, signature.parameters[key]) for key, x in bound.kwargs.items()]

            def native(spare: Scratch, *operands: Any, **attributes: np.generic) -> R:
                handler = jax.ffi.ffi_call(
                    PREFIX + name,
                    [*results, *spare],
                    input_output_aliases={i: i for i in range(in_place)},
                    vmap_method="sequential",
                )
                arrays = [np.uint8(0) if x is None else x for x in operands]
                return jax.tree.unflatten(structure, handler(*arrays, **attributes)[: len(results)])

            branches = dict.fromkeys(
                _platforms(HANDLERS, name), lambda *operands: native((), *operands, *scalars)
            )
            if _experimental.value and (spare := scratch(**bound.arguments)) is not None:
                attributes = {f"static{i}": x for i, x in enumerate(scalars)}
                branches |= dict.fromkeys(
                    _platforms(EXPERIMENTAL, name), functools.partial(native, spare, **attributes)
                )
            return lax.platform_dependent(*bound.args, default=defined, **branches)

        return jax.jit(call, static_argnames=statics)

    return decorate


def _platforms(table: dict[str, dict[str, Any]], name: str) -> list[str]:
    if _definitions_only.value or (_as_accelerator.value and name not in table.get("CUDA", ())):
        return []
    return [platform.lower() for platform, handlers in table.items() if name in handlers]


def _scalar(value: float, parameter: inspect.Parameter) -> np.generic:
    return {float: np.float32, bool: np.bool_}.get(parameter.annotation, np.int32)(value)


def _check_shapes(name: str, bound: inspect.BoundArguments) -> None:
    with jaxtyped("context"):  # type: ignore[attr-defined]
        for parameter, value in zip(bound.signature.parameters.values(), bound.args, strict=False):
            if not isinstance(value, parameter.annotation):
                found = value if value is None else jax.typeof(value)
                raise TypeError(f"{name}: {parameter} does not fit the other operands: got {found}")
