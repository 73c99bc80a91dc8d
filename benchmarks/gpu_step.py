"""One request's speculative step and its parts, on a Llama-3.1-8B shape with a forced tree."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu_common import LLAMA_8B, TINY, Figures, Measurements, milliseconds
from jax_spec import decode, ragged, speculate
from jax_spec.drafters import Context, Drafter, Eagle
from jax_spec.drafters.eagle_head import EagleConfig, EagleHead
from jax_spec.models import Config, Decoder, Output, random_params, tensors
from jax_spec.models.decoder import for_drafting
from jax_spec.pytree import pytree, static
from jax_spec.tree import Choices, Tree

LEVELS, TINY_LEVELS = (10, 11, 11, 11, 10, 10), (2,)  # nodes at each depth below the root


@pytree
class Hollow(Decoder):
    """Builds atoms and moves its cache, but computes nothing: it always wants token 0."""

    def forward(self, cache: Any, batch: ragged.Batch, taps: tuple[int, ...] = ()) -> Any:
        rows = batch.positions[:, None]  # so that nothing folds into a constant
        logits = jnp.cos(rows) - jnp.arange(self.config.vocab_size)
        hidden = jnp.cos(rows + jnp.arange(self.config.hidden_size))
        return cache, Output(
            logits, (hidden,) * len(taps), failed=ragged.Plan.of(batch).atoms.overflow
        )


@pytree
class Forced(Drafter):
    """Token 0 at each node, so that `Hollow` accepts a path of full depth."""

    choices: Choices = static()

    @property
    def max_depth(self) -> int:
        return self.choices.depth

    def propose(self, state: Any, context: Context) -> tuple[Any, Tree]:
        parents = jnp.array([self.choices.parents])
        return state, Tree.of(jnp.zeros_like(parents), parents)


def _eagle(target: Config, choices: Choices, max_len: int) -> Eagle:
    config = EagleConfig(
        layers=replace(target, windows=(0,)),
        taps=(0, target.layers // 2, target.layers - 1),
        feature_size=target.hidden_size,
        draft_vocab_size=min(32000, target.vocab_size),
    )
    params = tensors.random_tensors(
        tensors.all_shapes(config.parts()), jax.random.key(1), target.dtype
    )
    return Eagle(
        head=EagleHead.build(config, params, for_drafting),
        rotations=jnp.asarray(target.ropes[0].table(max_len)),
        token_ids=jnp.arange(config.draft_vocab_size),
        lookup=None,
        choices=choices,
        levels=choices.depth,
        width=choices.width,
        children=max(choices.top_ks),
    )


def measurements(tiny: bool) -> Measurements:
    config, levels, context, calls = (
        (TINY, TINY_LEVELS, 8, 1) if tiny else (LLAMA_8B, LEVELS, 1024, 8)
    )
    choices = Choices.of(
        (0,) * depth + (i,) for depth, size in enumerate(levels) for i in range(size)
    )
    nodes, slots = len(choices.nodes), np.zeros(1, np.int32)
    limits = decode.Limits(vocab_size=config.vocab_size, max_len=2 * context + 16)
    greedy = decode.SamplingParams(temperature=0, max_tokens=None)
    requests = decode.prepare(limits, [[1] * context], greedy)

    model = Decoder.build(config, random_params(config, jax.random.key(0)), limits.max_len)
    hollow, forced = Hollow(**vars(model) | {"layers": ()}), Forced(choices)
    eagle = _eagle(config, choices, limits.max_len)

    @jax.jit
    def start(model: Decoder, drafter: Drafter) -> speculate.State:
        """As if the prompt had been read, and the forced tree drafted."""
        state = speculate.init(model, drafter, decode.init(1, limits), tree_size=nodes)
        state = speculate.rewind(
            drafter, speculate.admit(drafter, state, slots, requests), slots, context - 1
        )
        tree = forced.propose(None, None)[1]
        return replace(state, trees=state.trees.unpack(slots, tree, config.vocab_size))

    def target_pass() -> Figures:
        state = start(hollow, forced)
        schedule = jax.jit(speculate.schedule, static_argnums=3)
        batch, _ = schedule(hollow, state, slots, nodes)
        assert batch.live_rows == nodes
        forward = jax.jit(Decoder.forward, donate_argnums=1)
        return {"ms": milliseconds(lambda c: forward(model, c[0], batch), (state.cache,), calls)}

    def steps(model: Decoder, drafter: Drafter) -> Figures:
        step, infos = jax.jit(functools.partial(speculate.step, rows=nodes), donate_argnums=2), []

        def advance(state: speculate.State) -> speculate.State:
            state, info = step(model, drafter, state)
            infos.append(info)
            return state

        ms = milliseconds(advance, start(hollow, drafter), calls)
        assert all(np.asarray(info.drafted)[0].sum() == nodes - 1 for info in infos), (
            "a tree was cut"
        )
        return {"ms": ms}

    yield f"target pass: {nodes} nodes after {context} tokens", target_pass
    yield "bookkeeping: atoms, tree, walk and copies", lambda: steps(hollow, forced)
    yield f"bookkeeping and the head, {choices.depth} deep", lambda: steps(hollow, eagle)
    if not tiny:  # the same code as above, and slow to compile
        yield "whole step", lambda: steps(model, eagle)
