"""Load balancing for mixture-of-experts layers, after TensorRT-LLM's MoE load balancer."""

from jax_spec.balance.balancer import Balancer, Schedule
from jax_spec.balance.metrics import Balancedness, balancedness, moves, rank_load
from jax_spec.balance.placement import Meta, Placement
from jax_spec.balance.planner import plan
from jax_spec.balance.routing import Statistics, count, route
from jax_spec.balance.signal import Owner, Signal
from jax_spec.balance.storage import load, save
from jax_spec.balance.transfer import move_experts

__all__ = [
    "Balancedness",
    "Balancer",
    "Meta",
    "Owner",
    "Placement",
    "Schedule",
    "Signal",
    "Statistics",
    "balancedness",
    "count",
    "load",
    "move_experts",
    "moves",
    "plan",
    "rank_load",
    "route",
    "save",
]
