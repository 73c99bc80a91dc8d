"""Measures what a pass costs on this machine, once. The size of the trees follows from that."""

import contextlib
import json
import time
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jax_spec import kernels
from jax_spec.drafters import Costs, PassCost
from jax_spec.engine import capacity, programs, saved
from jax_spec.engine.devices import OneDevice
from jax_spec.engine.programs import Weights
from jax_spec.kernels.native import cpu
from jax_spec.models import Config, Decoder
from jax_spec.pytree import nbytes

CPU_ROWS = (1, 3, 6, 9, 12, 16, 24, 40)  # among them, where a tile of each CPU is full
ACCELERATOR_ROWS = (4, 16, 64, 256)  # the runner's shapes, since padding costs as much as a row
SECONDS = 0.7  # spent on each network, unless three rounds take longer
BUILDING_SECONDS = 7e-4
# A CPU's arithmetic hides behind its wait for the weights, and on a shared machine that wait varies
# by the minute. So that trees pay in its best minutes too, each row costs this share of its sums.
UNHIDDEN = 0.3
# How much slower than the GEMM attention streams bytes, and how much slower it multiplies.
KEY_SLOWDOWN, SCORE_SLOWDOWN = 1.3, 2.0


def _timed_rows() -> tuple[int, ...]:
    return CPU_ROWS if kernels.on_cpu_path() else ACCELERATOR_ROWS


def _rising(times: np.ndarray) -> np.ndarray:
    """Lowered until none exceeds a later one."""
    return np.minimum.accumulate(times[::-1])[::-1]


def _time_passes(devices: OneDevice, weights: Weights) -> np.ndarray:
    """The lower quartile of several rounds, since noise only adds. More rows never take less."""
    counts, nothing = _timed_rows(), [()] * devices.replicas
    cache, _ = devices.run(programs.init_rehearsal, weights, None, nothing, most=counts[-1])

    def seconds(rows: int) -> float:
        nonlocal cache
        most = counts[-1] if kernels.on_cpu_path() else rows
        start, operands = time.perf_counter(), [(np.int32(rows),)] * devices.replicas
        cache, results = devices.run(programs.rehearse, weights, cache, operands, most=most)
        results()
        return time.perf_counter() - start

    for rows in counts[:1] if kernels.on_cpu_path() else counts:
        seconds(rows)  # compiles
    rounds = [list(map(seconds, counts))]
    more = devices.agree(np.int32(np.clip(SECONDS / sum(rounds[0]), 2, 12)))
    rounds += [list(map(seconds, counts)) for _ in range(int(more))]
    quiet = np.quantile(rounds, 0.25, axis=0, method="lower")
    return _rising(quiet)


def _file_for(devices: OneDevice, model: Decoder) -> Path:
    setting = cpu.thread_count(), devices.axes and devices.axes.mesh.shape, _timed_rows()
    shapes = [(leaf.shape, leaf.dtype.name) for leaf in jax.tree.leaves(model)[:32]]
    return saved.file_for("costs", repr((setting, model.config, shapes)))


def _seconds_by_rows(devices: OneDevice, weights: Weights) -> np.ndarray:
    """From the saved table, if every process has one."""
    path, known = _file_for(devices, weights.model), np.zeros_like(_timed_rows(), np.float32)
    with contextlib.suppress(OSError, ValueError, TypeError):
        known[:] = np.reshape(json.loads(path.read_bytes()), known.shape)
    known = devices.agree(np.where(np.isfinite(known), known, 0))
    if (known > 0).all():
        return known
    measured = devices.agree(_time_passes(devices, weights).astype(np.float32))
    saved.keep(path, json.dumps(measured.tolist()).encode())
    return measured


def _pass_cost(config: Config, streamed: int, seconds: np.ndarray, most_rows: int) -> PassCost:
    """Attention is too small a part of a short pass to time, so it follows from the GEMM."""
    rows, timed = np.arange(most_rows + 1), _timed_rows()
    slope = (seconds[-1] - seconds[-3]) / (timed[-1] - timed[-3])
    by_rows = np.interp(rows, timed, seconds) + slope * np.maximum(rows - timed[-1], 0)
    if kernels.on_cpu_path():
        least = UNHIDDEN * min(slope, *seconds / timed) * rows
        by_rows = least + _rising(by_rows - least)
    numbers = 2 * config.layers * config.head_size
    key_bytes = numbers * config.kv_heads * jnp.dtype(config.dtype).itemsize
    per_key = KEY_SLOWDOWN * seconds[0] * key_bytes / streamed
    per_score = SCORE_SLOWDOWN * slope * numbers * config.q_heads / capacity.active_weights(config)
    return PassCost(jnp.float32(by_rows), float(per_key), float(per_score))


def measure(devices: OneDevice, config: Config, weights: Weights, most_rows: int) -> Costs:
    """`config` is the whole target's, also where each device holds a part."""

    def of(config: Config, model: Decoder, streamed: int) -> PassCost:
        seconds = _seconds_by_rows(devices, replace(weights, model=model))
        return _pass_cost(config, streamed, seconds, most_rows)

    streamed, network = capacity.active_bytes(config), weights.drafter.network(weights.model)
    target = of(config, weights.model, streamed)
    if isinstance(network, Decoder):
        draft = of(network.config, network, nbytes(network))
    else:  # a head's one layer adds little to the time that its weights take
        draft = PassCost(target.by_rows * np.float32(nbytes(network) / streamed))
    output = config.vocab_size * config.hidden_size / capacity.active_weights(config)
    return Costs(target, draft, BUILDING_SECONDS, output * target.by_rows[-1] / most_rows)
