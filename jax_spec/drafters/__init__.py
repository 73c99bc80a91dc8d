"""The `Drafter` interface, and the drafters that come with it."""

from jax_spec.drafters.draft_model import DraftModel
from jax_spec.drafters.eagle import Eagle
from jax_spec.drafters.growing import Growing
from jax_spec.drafters.interface import Context, Drafter, NoDraft, Sizes, Verdict
from jax_spec.drafters.loading import load
from jax_spec.drafters.lookup import Lookup
from jax_spec.drafters.medusa import Medusa
from jax_spec.drafters.neural import Neural
from jax_spec.drafters.pricing import Costs, PassCost

__all__ = [
    "Context",
    "Costs",
    "DraftModel",
    "Drafter",
    "Eagle",
    "Growing",
    "Lookup",
    "Medusa",
    "Neural",
    "NoDraft",
    "PassCost",
    "Sizes",
    "Verdict",
    "load",
]
