"""Rollouts on a Qwen3-1.7B shape: the Engine, and the loop that one would write by hand.

Each system runs a round that compiles, takes new weights, and runs the round that counts.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.gpu_common import QWEN_1_7B, TINY, Figures, Measurements, seconds
from jax_spec import Engine, SamplingParams
from jax_spec.kernels.cache import split_heads
from jax_spec.models import Config, Decoder, Params, random_params
from jax_spec.models.layer import norm, run_layer


@dataclass(frozen=True)
class Workload:
    config: Config
    prompts: int
    samples: int
    prompt_length: int
    longest: int
    slots: int

    @property
    def max_len(self) -> int:
        return self.prompt_length + self.longest

    def measure(self, load: Callable[[Params], Any], generate: Callable[..., Any]) -> Figures:
        rng = np.random.default_rng(0)
        prompts = rng.integers(self.config.vocab_size, size=(self.prompts, self.prompt_length))
        lengths = np.ceil(self.longest * np.minimum(rng.lognormal(-2, 1, self.prompts), 1)).astype(
            int
        )
        figures = {}
        for seed in range(2):
            params = jax.block_until_ready(random_params(self.config, jax.random.key(seed)))
            figures["swap_s"] = seconds(functools.partial(load, params))
            figures["s" if seed else "first_s"] = seconds(lambda: generate(prompts, lengths))
        return figures | {"tokens/s": self.samples * lengths.sum() / figures["s"]}

    def __str__(self) -> str:
        return f"rollouts: {self.prompts} prompts x {self.samples}, up to {self.longest} tokens"


def _workload(tiny: bool) -> Workload:
    return Workload(TINY, 2, 2, 3, 8, 1) if tiny else Workload(QWEN_1_7B, 64, 8, 128, 512, 256)


def _engine(work: Workload, experimental: bool) -> Figures:
    """Without a drafter: on random weights, drafts would be neither right nor wrong by merit."""
    params = random_params(work.config, jax.random.key(0))
    engine = Engine(
        work.config,
        params,
        draft=None,
        experimental_kernels=experimental,
        max_len=work.max_len,
        slots=work.slots,
        token_budget=work.slots,
    )

    def generate(prompts: np.ndarray, lengths: np.ndarray) -> None:
        each = [SamplingParams(n=work.samples, max_tokens=int(n), ignore_eos=True) for n in lengths]
        done = engine.generate(prompts.tolist(), each)
        assert sum(len(one.token_ids) for one in done) == work.samples * lengths.sum()

    return work.measure(engine.update_weights, generate)


def _dense_pass(model: Decoder, cache: list[Any], tokens: jax.Array, start: Any) -> Any:
    config, (n, length), live = model.config, tokens.shape, jnp.int32(tokens.size)
    positions = start + jnp.arange(length)
    rotations = model.rotations[0][jnp.tile(positions, n)]

    def attend(old: Any, qkv: jax.Array, head_norms: Any) -> Any:
        heads = split_heads(qkv, rotations, head_norms, config.q_heads, config.eps)
        q, *new = (x.reshape(n, length, *x.shape[1:]).astype(config.dtype) for x in heads)
        k, v = (
            lax.dynamic_update_slice_in_dim(*pair, start, 1) for pair in zip(old, new, strict=True)
        )
        mask = jnp.arange(k.shape[1]) <= positions[:, None]
        return (k, v), jax.nn.dot_product_attention(q, k, v, mask=mask).reshape(n * length, -1)

    x, written = model.embed(tokens.ravel(), live), []
    for layer, old in zip(model.layers, cache, strict=True):
        new, x, *_ = run_layer(config, layer, x, live, functools.partial(attend, old))
        written.append(new)
    return written, model.unembed(
        norm(config, model.final_norm, x[length - 1 :: length], live), live
    )


@functools.partial(jax.jit, static_argnames="steps")
def _dense_loop(model: Decoder, prompts: jax.Array, steps: int) -> jax.Array:
    """All samples advance together until the longest is done."""
    config, (n, start) = model.config, prompts.shape
    blank = jnp.zeros((n, start + steps, config.kv_heads, config.head_size), config.dtype)

    def step(carry: Any, i: jax.Array) -> Any:
        tokens = jax.random.categorical(jax.random.key(i), carry[1])
        return _dense_pass(model, carry[0], tokens[:, None], start + i), tokens

    prefilled = _dense_pass(model, [(blank, blank)] * config.layers, prompts, 0)
    return lax.scan(step, prefilled, jnp.arange(steps))[1]


def _dense(work: Workload) -> Figures:
    model = None

    def load(params: Params) -> Decoder:
        nonlocal model
        return (model := Decoder.build(work.config, params, work.max_len))

    return work.measure(
        load,
        lambda prompts, lengths: _dense_loop(
            model, prompts.repeat(work.samples, 0), int(lengths.max())
        ),
    )


def measurements(tiny: bool, experimental: bool = False) -> Measurements:
    yield str(work := _workload(tiny)), lambda: _engine(work, experimental)


def rivals(tiny: bool) -> Measurements:
    yield str(work := _workload(tiny)), lambda: _dense(work)
