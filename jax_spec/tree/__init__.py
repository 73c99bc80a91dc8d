"""Draft trees and their per-slot buffers, after TensorRT-LLM's EAGLE buffers."""

from jax_spec.tree.buffers import TreeBuffers
from jax_spec.tree.choices import Choices
from jax_spec.tree.growth import Candidates, Frontier, grow, rerank
from jax_spec.tree.render import render
from jax_spec.tree.tree import Source, Tree, packed_masks, paths, position_offsets

__all__ = [
    "Candidates",
    "Choices",
    "Frontier",
    "Source",
    "Tree",
    "TreeBuffers",
    "grow",
    "packed_masks",
    "paths",
    "position_offsets",
    "render",
    "rerank",
]
