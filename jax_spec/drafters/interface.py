"""What a speculative step needs of a drafter, and what it tells one."""

from dataclasses import dataclass
from typing import Any, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from jax_spec import decode
from jax_spec.decode import Emitted
from jax_spec.decode.token import position_keys
from jax_spec.drafters.calibration import Calibration
from jax_spec.drafters.pricing import Prices
from jax_spec.kernels.noise import gumbel
from jax_spec.models import Decoder, Model, Output
from jax_spec.pytree import pytree, static
from jax_spec.ragged import Batch, Layout
from jax_spec.tree import Tree
from jax_spec.tree.tree import MAX_NODES
from jax_spec.workspace import Workspace


@dataclass(frozen=True)
class Sizes:
    """The static sizes of the state that a drafter joins."""

    layout: Layout
    vocab_size: int
    tree_size: int
    sampled: bool  # the acceptance rule wants children drawn from distributions that it can read


@pytree
class Verdict:
    """What the target made of one step. Row i is slot `batch.sequences.slots[i]`, or -1."""

    decode: decode.State  # with the emitted tokens appended
    batch: Batch
    output: Output
    tree: Tree  # as proposed; the step verified the first `batch.sequences.n_nodes` nodes
    emitted: Emitted


@pytree
class Context:
    """The requests to draft for, by row."""

    sizes: Sizes = static()
    rows: int = static()  # the step's row budget, which also suits a drafter's own passes
    target: Model
    decode: decode.State
    slots: Int32[Array, " n"]  # -1 where no request is running
    ready: Bool[Array, " n"]  # has read its prompt, and wants a tree
    tables: Int32[Array, "n table"]
    calibration: Calibration
    prices: Prices

    def noise(
        self, depth: Int32[Array, ""] | int, tokens: Int32[Array, "n *shape"]
    ) -> Float32[Array, "n *shape"]:
        """The Gumbel noise that the target will add to these tokens, below a node at `depth`.

        Zeros under a rule that reads the children: drafts that knew its noise would bias it.
        """
        if self.sizes.sampled:
            return jnp.zeros(tokens.shape)
        keys = position_keys(self.decode, self.slots, depth)
        return gumbel(keys, tokens.reshape(len(tokens), -1)).reshape(tokens.shape)


class Drafter(Protocol):
    """A pytree, with any weights as leaves. Its state is fixed-size arrays.

    Subclass it, and define `propose` and whatever else differs from these defaults. Under the
    walk, nothing that a drafter does can change the output.
    """

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's hidden states that `commit` needs."""
        return ()

    @property
    def max_depth(self) -> int:
        """No tree of this drafter is deeper."""
        return MAX_NODES

    @property
    def lookahead(self) -> int:
        """Cache rows past the root that drafting writes to."""
        return 0

    @property
    def prompt_gain(self) -> float:
        """The share of an answer's time that it saves if `commit` sees its prompt's logits too."""
        return 0.0

    def network(self, target: Decoder) -> Any:
        """The weights that one pass of drafting reads, from which its cost follows."""
        return ()

    def init(self, sizes: Sizes) -> Any:
        """The state for all slots."""
        return ()

    def reset(self, state: Any, slots: Int32[Array, " n"]) -> Any:
        """Forget these slots: their request has ended, or has lost its cache blocks."""
        return state

    def commit(self, state: Any, verdict: Verdict, context: Context) -> Any:
        """Learn from a step: its accepted tokens, its logits and the tapped hidden states."""
        return state

    def propose(self, state: Any, context: Context) -> tuple[Any, Tree]:
        """One tree per row. Nodes past `context.sizes.tree_size` are dropped.

        It is not called while drafting rests.
        """

    def passes(self, state: Any) -> Int32[Array, ""] | int:
        """How often the last `propose` ran the network."""
        return 0

    def workspace(self, state: Any) -> Workspace | None:
        """Where the distributions that a tree's `drawn_from` names are kept."""
        return None


@pytree
class NoDraft(Drafter):
    """Plain decoding."""

    @property
    def max_depth(self) -> int:
        return 0

    def propose(self, state: Any, context: Context) -> tuple[Any, Tree]:
        return state, Tree.chain(jnp.zeros((len(context.slots), 0), jnp.int32))
