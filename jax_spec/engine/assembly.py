"""Sizes the Engine's parts for a model and its options, and puts them together."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jax_spec import decode, kernels, speculate
from jax_spec.drafters import Costs
from jax_spec.engine import capacity, costs
from jax_spec.engine.blocks import BlockPool
from jax_spec.engine.core import Core
from jax_spec.engine.devices import Devices, OneDevice
from jax_spec.engine.keeping import KeepingDevice
from jax_spec.engine.options import Options
from jax_spec.engine.programs import MOST_STEPS, Shape, Weights
from jax_spec.engine.rebalance import Rebalancer
from jax_spec.engine.runner import Runner
from jax_spec.engine.scheduler import Scheduler, blocks_for
from jax_spec.engine.tokenizer import Tokenizer
from jax_spec.models import Config, Params
from jax_spec.models.sharding import Axes

MOST_NODES = 24  # in a tree whose size follows its cost
PINNED_NODES = 8  # in a tree that the tokens depend on, and so must not follow a measurement
TOKENS_PER_STEP = 4  # that a request is given cache blocks for, ahead of several steps


def assemble(config: Config, params: Params, tokenizer: Tokenizer | None, options: Options) -> Core:
    """Refuses what cannot fit before it reads the weights."""
    max_len, rule = options.max_len or config.max_positions, options.rule
    if max_len > config.max_positions:
        raise ValueError(f"max_len is {max_len}, and the model's context is {config.max_positions}")
    axes = options.mesh and Axes.of(options.mesh, options.axes, config)
    devices = Devices(axes) if axes else KeepingDevice() if options.keep_programs else OneDevice()
    rebalancer = Rebalancer(axes, config, **options.balance) if axes and axes.expert else None
    if options.balance and not rebalancer:
        raise ValueError("balance needs a mesh with an expert axis")

    drafter = options.drafter(config, tokenizer)
    choices = getattr(drafter, "choices", None)
    pinned = options.tree_size or (len(choices.nodes) if choices else 0)
    pinned = pinned or (PINNED_NODES if rule.reads_children else 0)
    tree_size = (pinned or MOST_NODES) if drafter.max_depth else 1
    slots = min(options.slots, options.token_budget)
    length = speculate.cache_length(drafter, max_len, tree_size)
    table_width = blocks_for(length)
    per_block = capacity.block_bytes(axes.local(config) if axes else config, drafter, rule)
    weight_bytes = (
        capacity.model_bytes(config) * devices.replicas // (axes.mesh.size if axes else 1)
    )
    blocks = capacity.cache_blocks(
        weight_bytes, per_block, slots * table_width, options.cache_bytes
    )
    shape = Shape(
        slots=slots,
        limits=decode.Limits(vocab_size=config.vocab_size, max_len=max_len, **options.limits),
        tree_size=tree_size,
        rule=rule,
        blocks=int(devices.agree(blocks)),
        token_budget=options.token_budget,
        keeps_logits=kernels.on_cpu_path() and not (axes and axes.tensor),
        experimental_kernels=options.experimental_kernels,
    )

    model = devices.build(config, params, max_len, rebalancer.placement if rebalancer else None)
    weights = Weights(model, *devices.share((drafter, None, options.processor)))
    table = Costs.flat()
    if drafter.max_depth and not pinned:
        table = costs.measure(devices, config, weights, options.token_budget)
    if not shape.keeps_logits:
        table = replace(table, logit_row=None)
    weights = replace(weights, costs=devices.share(jax.tree.map(jnp.float32, table)))

    def scheduler() -> Scheduler:
        pool = BlockPool(shape.blocks, capacity.IDLE_CACHE_BYTES // per_block)
        lookahead = length - max_len + TOKENS_PER_STEP * MOST_STEPS
        return Scheduler(
            pool, slots, table_width, options.token_budget, lookahead, options.prefix_caching
        )

    runner = Runner(devices, shape, weights)
    return Core([scheduler() for _ in range(devices.replicas)], runner, config.end_ids, rebalancer)
