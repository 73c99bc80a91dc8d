"""Systems in processes of their own, which take turns at each prompt.

A shared machine's memory speed can move by half within a minute, so systems that ran one after the
other could not be compared. The processes import this module, which imports none of the systems.
"""

import multiprocessing
import os
import pkgutil
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from benchmarks import machine
from benchmarks.timing import Request, Result, System, Workload, time_request

_loaded: dict[str, System] = {}


@dataclass(frozen=True)
class Entrant:
    process: str  # Entrants that name the same one share a copy of the weights.
    loader: str  # This package's `module:function`, which takes the workload and returns a System.
    args: tuple[Any, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)  # As its process starts.


def _new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _call(function: str, *args: Any) -> Any:
    return pkgutil.resolve_name(f"benchmarks.{function}")(*args)


def isolated(function: str, *args: Any) -> Any:
    """Call this package's `module:function` in a process of its own."""
    with _new_process() as process:
        return process.submit(_call, function, *args).result()


def _load(name: str, entrant: Entrant, workload: Workload) -> None:
    _loaded[name] = _call(entrant.loader, workload, *entrant.args)
    _time(name, workload.warm_up)


def _time(name: str, prompt: list[int]) -> Request:
    return time_request(_loaded[name].generate, prompt)


def _result(name: str, requests: list[Request]) -> Result:
    return Result(_loaded[name].version, machine.peak_memory(), requests)


def run(
    entrants: Mapping[str, Entrant], workload: Workload, before_round: Callable[[], None]
) -> dict[str, Result]:
    """One heat, of a round for each prompt. Only one process works at any time."""
    with ExitStack() as stack:
        homes = {one.process for one in entrants.values()}
        processes = {home: stack.enter_context(_new_process()) for home in homes}

        def ask(name: str, function: Any, *args: Any) -> Any:
            return processes[entrants[name].process].submit(function, name, *args).result()

        for name, entrant in entrants.items():
            with patch.dict(os.environ, entrant.environment):
                ask(name, _load, entrant, workload)
        requests: dict[str, list[Request]] = {name: [] for name in entrants}
        for prompt in workload.prompts:
            before_round()
            for name in entrants:
                requests[name].append(ask(name, _time, prompt))
        return {name: ask(name, _result, requests[name]) for name in entrants}
