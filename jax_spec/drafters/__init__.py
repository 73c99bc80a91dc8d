"""The `Drafter` interface, and the drafters that come with it."""

from jax_spec.drafters.growing import Growing
from jax_spec.drafters.interface import Context, Drafter, NoDraft, Sizes, Verdict
from jax_spec.drafters.lookup import Lookup

__all__ = ["Context", "Drafter", "Growing", "Lookup", "NoDraft", "Sizes", "Verdict"]
