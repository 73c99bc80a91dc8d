"""What a speculative step needs of a model."""

from typing import Any, Protocol

from jaxtyping import Array, Bool, Float, Float32, Int32

from jax_spec.pytree import pytree
from jax_spec.ragged import Batch, Layout


@pytree
class Output:
    """Rows past the live ones are unspecified."""

    logits: Float[Array, "logit_rows vocab"]
    hidden: tuple[Float32[Array, "rows hidden"], ...] = ()  # one per tap
    expert_counts: Int32[Array, "layers experts"] | None = None
    failed: Bool[Array, ""] | bool = False  # the pass was incomplete, and nothing of it may be used


class Model(Protocol):
    """A pytree, with its weights as leaves, that owns an opaque cache."""

    @property
    def max_chunk(self) -> int | None:
        """The most rows that one sequence may have in a pass, if there is a limit."""
        return None

    def init_cache(self, layout: Layout) -> Any:
        """An empty cache, with room for what `layout` says."""

    def forward(self, cache: Any, batch: Batch, taps: tuple[int, ...] = ()) -> tuple[Any, Output]:
        """Cache every row of the batch, and return logits for `batch.logit_rows`.

        Tap l is the residual stream that enters layer l. The tap after the last layer is normed.
        """

    def commit(self, cache: Any, batch: Batch, path: Int32[Array, "n depth"]) -> Any:
        """Keep only these nodes of each tree, padded with -1, as the rows from its root on."""
