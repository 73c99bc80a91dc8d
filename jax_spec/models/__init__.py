"""The `Model` interface, one decoder for every family, and checkpoint loading."""

from jax_spec.models.checkpoint import read_config, read_params
from jax_spec.models.config import Config
from jax_spec.models.decoder import Decoder
from jax_spec.models.dense import DenseModel
from jax_spec.models.differentiable import forward
from jax_spec.models.interface import Model, Output
from jax_spec.models.tensors import Params, random_params

__all__ = [
    "Config",
    "Decoder",
    "DenseModel",
    "Model",
    "Output",
    "Params",
    "forward",
    "random_params",
    "read_config",
    "read_params",
]
