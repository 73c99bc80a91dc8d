"""Moves experts between the Engine's steps, as the balancer hands over new placements."""

import os
from dataclasses import replace

import jax
import numpy as np

from jax_spec import balance
from jax_spec.balance import Placement
from jax_spec.models import Config, Decoder
from jax_spec.models.sharding import Axes

_add = jax.jit(balance.Statistics.add)


class Rebalancer:
    """It sees only counts that all processes share, and steps that they all take, so they agree."""

    def __init__(
        self,
        axes: Axes,
        config: Config,
        *,
        slots_per_rank: int | None = None,
        nodes: int = 1,
        groups: int = 1,
        placement: Placement | str | os.PathLike[str] | None = None,
        schedule: balance.Schedule | None = None,
    ) -> None:
        ranks = axes.size(axes.expert)
        if isinstance(placement, str | os.PathLike):
            placement = balance.load(placement)
        default = (
            -(-config.experts // ranks) if placement is None else placement.slot_expert.shape[-1]
        )
        meta = balance.Meta(
            config.experts, config.top_k, ranks, slots_per_rank or default, nodes, groups
        )
        if placement is None:
            placement = Placement.stack([Placement.initial(meta)] * config.layers)
        placement.check(meta, (config.layers,))
        self._axes, self._balancer = axes, balance.Balancer(meta, placement, schedule)
        self._statistics = balance.Statistics.init(config.layers, config.experts)

    @property
    def placement(self) -> Placement:
        return Placement.stack(self._balancer.placements)

    @property
    def balancedness(self) -> balance.Balancedness:
        return balance.balancedness(self.placement, self._statistics.load)

    def step(self, model: Decoder, counts: np.ndarray) -> Decoder:
        """Take a step's counts. A layer that is due gets its new weights and tables together."""
        balancer, axes, layers = self._balancer, self._axes, list(model.layers)
        balancer.signal = balancer.signal.to_device()
        self._statistics = _add(self._statistics, counts, skip=balancer.signal.skip)
        for index, placement in balancer.step(self._statistics.load):
            stacks = layers[index].gate_up, layers[index].down
            gate_up, down = balance.move_experts(
                stacks,
                jax.device_get(layers[index].placement),
                placement,
                mesh=axes.mesh,
                axis=axes.expert,
            )
            layers[index] = replace(
                layers[index], gate_up=gate_up, down=down, placement=axes.replicate(placement)
            )
        return replace(model, layers=tuple(layers))
