"""Logits to tokens, per request, after TensorRT-LLM's dynamic decode layer."""

from jax_spec.decode import beams
from jax_spec.decode.params import SamplingParams
from jax_spec.decode.settings import Limits, Requests, Settings, prepare
from jax_spec.decode.state import Processor, State, Status, init, setup
from jax_spec.decode.token import Distribution, advance, choose, process
from jax_spec.decode.walk import Emitted, step, walk

__all__ = [
    "Distribution",
    "Emitted",
    "Limits",
    "Processor",
    "Requests",
    "SamplingParams",
    "Settings",
    "State",
    "Status",
    "advance",
    "beams",
    "choose",
    "init",
    "prepare",
    "process",
    "setup",
    "step",
    "walk",
]
