"""The Engine's options."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_spec import decode, drafters
from jax_spec.decode.params import MAX_ENTRIES, is_integer
from jax_spec.drafters import Drafter, Lookup, NoDraft
from jax_spec.engine.tokenizer import Tokenizer
from jax_spec.models import Config
from jax_spec.models.config import DTYPES
from jax_spec.tree.tree import MAX_NODES
from jax_spec.verify import RULES, Rule

_RANGES = {
    "max_len": (2, 2**24),
    "tree_size": (1, MAX_NODES),
    "seed": (-(2**63), 2**64 - 1),
    "slots": (1, 4096),
    "token_budget": (1, 65536),
    "cache_bytes": (1, 2**62),
}
_LIMITS = [one.name for one in fields(decode.Limits) if one.name not in ("vocab_size", "max_len")]
_LOOKUP_OPTIONS = [one.name for one in fields(Lookup)]
_LOADING_OPTIONS = ["lookup", "levels", "width", "children", "choices"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `Engine` and `Engine.from_pretrained`. A bad value raises `ValueError`."""

    draft: str | os.PathLike[str] | Drafter | None = "lookup"  # or a small model, or a head
    draft_options: Mapping[str, Any] = field(default_factory=dict)  # of `drafters.load` or `Lookup`
    dtype: DTypeLike | None = None  # by default, the checkpoint's
    max_len: int | None = None  # prompt and output together; by default, the model's context
    tree_size: int | None = None  # pins the nodes per tree, which otherwise follow their cost
    verify: str | Rule = "walk"
    seed: int | None = None  # for the requests that have none
    processor: decode.Processor | None = None
    slots: int = 64  # sequences that run at once, on each data replica
    token_budget: int = 256  # rows in one pass
    cache_bytes: int | None = None  # on each device
    prefix_caching: bool = True
    keep_programs: bool = False  # on disk, so that the next process neither traces nor compiles
    limits: Mapping[str, int] = field(default_factory=dict)  # fields of `decode.Limits`
    experimental_kernels: bool = False  # the CUDA attention and sampling that no GPU has yet proved
    mesh: jax.sharding.Mesh | None = None
    axes: Mapping[str, str] | None = None  # the mesh axis for "data", "tensor" and "expert"
    balance: Mapping[str, Any] = field(default_factory=dict)  # the keywords of `Rebalancer`

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (is_integer(value) and low <= value <= high):
                raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")
        if not (isinstance(self.verify, Rule) or self.verify in list(RULES)):
            raise ValueError(
                f"verify must be one of {', '.join(RULES)} or a Rule, not {self.verify!r}"
            )
        if self.dtype_name not in (None, *DTYPES):
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {self.dtype_name!r}")
        named = isinstance(self.draft, str | os.PathLike)
        if not (named or self.draft is None or hasattr(self.draft, "propose")):
            raise ValueError(
                "draft must be 'lookup', None, a hub name, a folder or a Drafter, "
                f"not {self.draft!r:.60}"
            )
        if self.draft_options and not named:
            raise ValueError("draft_options need a draft that is given by name")
        known = _LOOKUP_OPTIONS if self.draft == "lookup" else _LOADING_OPTIONS
        if unknown := self.draft_options.keys() - known:
            raise ValueError(
                f"draft_options for this draft are {', '.join(known)}, not {unknown.pop()!r}"
            )
        for name, size in self.limits.items():
            if name not in _LIMITS or not (is_integer(size) and 0 <= size <= MAX_ENTRIES):
                raise ValueError(
                    f"limits takes {', '.join(_LIMITS)} of 0 to {MAX_ENTRIES}, not {name}={size!r}"
                )
        own_code = (
            self.processor or isinstance(self.verify, Rule) or not (named or self.draft is None)
        )
        if self.keep_programs and (own_code or self.mesh or self.experimental_kernels):
            raise ValueError(
                "keep_programs cannot be combined with a mesh, experimental kernels, "
                "or your own processor, rule or drafter"
            )
        if self.mesh is None and (self.axes or self.balance):
            raise ValueError("axes and balance need a mesh")

    @property
    def dtype_name(self) -> str | None:
        """`dtype` as text."""
        return self.dtype if isinstance(self.dtype, str | None) else jnp.dtype(self.dtype).name

    @property
    def rule(self) -> Rule:
        """`verify` as a `Rule`."""
        return RULES[self.verify] if isinstance(self.verify, str) else self.verify

    def drafter(self, config: Config, tokenizer: Tokenizer | None) -> Drafter:
        """`draft` as a `Drafter`, loaded if it is a name."""
        if self.draft == "lookup":
            return Lookup(**self.draft_options)
        if not isinstance(self.draft, str | os.PathLike):
            return self.draft or NoDraft()
        vocabulary = tokenizer.vocabulary if tokenizer else None
        return drafters.load(
            self.draft, config, vocabulary=vocabulary, max_len=self.max_len, **self.draft_options
        )
