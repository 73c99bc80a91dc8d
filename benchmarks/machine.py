"""The machine under the race, as Linux describes it."""

import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean


@dataclass(frozen=True)
class Limits:
    bandwidth: float  # Bytes/s from memory, on all threads.
    flops: float  # FLOP/s in bf16, on all threads.

    @classmethod
    def mean(cls, probes: Sequence["Limits"]) -> "Limits":
        return cls(fmean(x.bandwidth for x in probes), fmean(x.flops for x in probes))


def cpu_name() -> str:
    return _field("/proc/cpuinfo", "model name") or platform.machine()  # Arm gives no name.


def threads() -> int:
    """The CPUs that this process may use, so `taskset` confines every system alike."""
    return len(os.sched_getaffinity(0))


def peak_memory() -> int:
    """This process's peak resident bytes. `ru_maxrss` would start from its parent's peak."""
    return 1024 * int(_field("/proc/self/status", "VmHWM").removesuffix("kB"))


def resident_memory() -> int:
    return 1024 * int(_field("/proc/self/status", "VmRSS").removesuffix("kB"))


def _field(file: str, key: str) -> str:
    match = re.search(rf"^{key}\s*:\s*(.*)", Path(file).read_text(), re.MULTILINE)
    return match[1] if match else ""
