"""A ragged batch: the new tokens of all sequences, end to end."""

import jax.numpy as jnp
from jaxtyping import Array, Int32

from jax_spec.kernels.atoms import unroll
from jax_spec.pytree import only, pytree, take
from jax_spec.tree import position_offsets

PerSequence = Int32[Array, " n"]


@pytree
class Sequences:
    """What each sequence adds in one pass: a chunk of its known text, then nodes of a tree."""

    slots: PerSequence
    tables: Int32[Array, "n table"]  # its cache blocks in logical order, padded with -1
    seen: PerSequence  # cache rows filled before this pass
    n_chunk: PerSequence
    n_nodes: PerSequence
    first_node: PerSequence  # above 0 when earlier passes have cached the nodes before it
    n_logits: PerSequence  # how many of its last rows need logits

    @property
    def n_tokens(self) -> PerSequence:
        """Its rows in the batch."""
        return self.n_chunk + self.n_nodes

    @property
    def starts(self) -> PerSequence:
        """Its first row in the batch."""
        return jnp.cumsum(self.n_tokens) - self.n_tokens

    @property
    def logit_starts(self) -> PerSequence:
        """Its first row in the logits."""
        return jnp.cumsum(self.n_logits) - self.n_logits

    @property
    def roots(self) -> PerSequence:
        """The cache row of node 0, which is also its position."""
        return self.seen + self.n_chunk - self.first_node


@pytree
class Batch:
    """One row per new token. Prompts, decodes and trees differ only in `prefix` and `masks`.

    A row attends to the first `prefix` cache rows of its sequence, and to row `prefix + j` for
    each bit j of its mask. Its position is its rank among those, and need not be its cache row.
    """

    sequences: Sequences
    seq: Int32[Array, " rows"]  # index in `sequences`, and -1 for the padding at the end
    tokens: Int32[Array, " rows"]
    positions: Int32[Array, " rows"]
    cache_rows: Int32[Array, " rows"]
    prefix: Int32[Array, " rows"]
    masks: Int32[Array, "rows words"]
    logit_rows: Int32[Array, " logit_rows"]

    @property
    def live_rows(self) -> Int32[Array, ""]:
        """How many rows come before the padding."""
        return self.sequences.n_tokens.sum(dtype=jnp.int32)

    @property
    def live_logits(self) -> Int32[Array, ""]:
        """How many of `logit_rows` come before the padding."""
        return self.sequences.n_logits.sum(dtype=jnp.int32)


def pack(
    sequences: Sequences,
    ids: Int32[Array, "slots max_len"],
    node_tokens: Int32[Array, "n nodes"],
    node_masks: Int32[Array, "n nodes words"],
    *,
    rows: int,
    logit_rows: int,
) -> Batch:
    """Lay sequences out in `rows` rows. Chunks are read from `ids`, by slot and position."""
    seq, offset = unroll(sequences.n_tokens, rows)
    slots, seen, n_chunk, roots = take(
        (sequences.slots, sequences.seen, sequences.n_chunk, sequences.roots), seq
    )
    cache_rows = jnp.where(seq >= 0, seen + offset, 0)
    in_chunk, nodes = (offset < n_chunk) | (seq < 0), cache_rows - roots
    itself = jnp.zeros(node_masks.shape[2], jnp.int32).at[0].set(1)
    masks = jnp.where(in_chunk[:, None], itself, node_masks[seq, nodes])
    prefix = jnp.where(in_chunk, cache_rows, roots)
    tokens = jnp.where(
        seq >= 0, jnp.where(in_chunk, ids[slots, cache_rows], node_tokens[seq, nodes]), 0
    )

    owner, index = unroll(sequences.n_logits, logit_rows)
    wanted = only(
        owner >= 0, take(sequences.starts + sequences.n_tokens - sequences.n_logits, owner) + index
    )
    return Batch(
        sequences, seq, tokens, prefix + position_offsets(masks), cache_rows, prefix, masks, wanted
    )


def pack_chunks(
    slots: PerSequence,
    tables: Int32[Array, "n table"],
    seen: PerSequence,
    n_chunk: PerSequence,
    n_logits: PerSequence,
    ids: Int32[Array, "slots max_len"],
    *,
    rows: int,
    logit_rows: int,
) -> Batch:
    """A batch without trees."""
    none = jnp.zeros_like(slots)
    sequences = Sequences(slots, tables, seen, n_chunk, none, none, n_logits)
    return pack(
        sequences, ids, none[:, None], none[:, None, None], rows=rows, logit_rows=logit_rows
    )
