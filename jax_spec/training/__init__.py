"""Training an EAGLE-3 head for a target model. Needs the `train` extra."""

from jax_spec.training.examples import Examples, read, sample
from jax_spec.training.head import frequent_tokens, head_config, init, save
from jax_spec.training.objective import Teacher, loss, optimizer, unroll, update
from jax_spec.training.run import Progress, Recipe, train

__all__ = [
    "Examples",
    "Progress",
    "Recipe",
    "Teacher",
    "frequent_tokens",
    "head_config",
    "init",
    "loss",
    "optimizer",
    "read",
    "sample",
    "save",
    "train",
    "unroll",
    "update",
]
