"""The Engine: a scheduler and a block table that touch no device, a runner, and a tokenizer."""

from jax_spec.engine.engine import Engine
from jax_spec.engine.options import Options
from jax_spec.engine.outputs import Completion, GenerationError, Piece
from jax_spec.engine.request import Request
from jax_spec.engine.tokenizer import Tokenizer

__all__ = ["Completion", "Engine", "GenerationError", "Options", "Piece", "Request", "Tokenizer"]
