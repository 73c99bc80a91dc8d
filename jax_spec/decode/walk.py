"""A whole decode step: one token after another, for as long as logits are at hand."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from jax_spec.decode.state import State
from jax_spec.decode.token import (
    Distribution,
    Slots,
    advance,
    choose,
    likeliest,
    process,
    token_log_probs,
)
from jax_spec.kernels.native import repeat
from jax_spec.kernels.outputs import copy_next_step_ids, transpose_log_probs
from jax_spec.kernels.sampling import NOT_A_NUMBER
from jax_spec.kernels.select import Logits
from jax_spec.pytree import only, pytree, take
from jax_spec.tree import Tree

# Given each request's distribution and its node, returns the distribution to draw from instead.
Reweigh = Callable[[Distribution, Slots, Int32[Array, " n"]], Distribution]


@pytree
class Emitted:
    """What one step produced, by row. Entries past `count` are padding."""

    tokens: Int32[Array, "n most"]
    count: Int32[Array, " n"]
    status: Int32[Array, " n"]
    log_probs: Float32[Array, "n most"]
    top_tokens: Int32[Array, "n most logprobs"]
    top_log_probs: Float32[Array, "n most logprobs"]
    path: Int32[Array, "n most"]  # the node whose logits gave each token


def publish(
    state: State, slots: Slots, count: Int32[Array, " n"], most: int
) -> tuple[State, Int32[Array, "n most"]]:
    """Run the output copies for the last `count` tokens of each slot."""
    tokens = copy_next_step_ids(state.ids, state.lengths, slots, count, max_new=most)
    log_probs = transpose_log_probs(
        state.log_probs, state.tiled_log_probs, state.lengths, slots, count
    )
    return replace(state, log_probs=log_probs), tokens


def walk(
    state: State,
    logits: Logits,
    slots: Slots,
    root_rows: Int32[Array, " n"],
    tree: Tree,
    *,
    most: int | None = None,
    reweigh: Reweigh | None = None,
) -> tuple[State, Emitted]:
    """Decode at each root, and go on at a child for as long as the chosen token is one.

    Node j of request i has its logits in row `root_rows[i] + j`. At most `most` tokens come out.
    """
    n, most = len(slots), most or tree.tokens.shape[1]
    Walk = tuple[State, Array, Array, tuple[Array, ...]]

    def visit(carry: Walk) -> Walk:
        state, depth, nodes, trail = carry
        live, rows = only(nodes >= 0, slots), root_rows + nodes
        target = process(state, logits, live, rows)
        tokens = choose(state, reweigh(target, live, nodes) if reweigh else target, live)
        log_probs = token_log_probs(state, logits, rows, target.scores, live, tokens)
        tokens = jnp.where(jnp.isnan(log_probs) & (tokens >= 0), NOT_A_NUMBER, tokens)
        top = likeliest(state, logits, rows, target.scores, live)
        state = advance(state, live, tokens, log_probs)

        entry = only(tokens >= 0, nodes), *top
        trail = tuple(old.at[:, depth].set(new) for old, new in zip(trail, entry, strict=True))
        matches = (tree.parents == nodes[:, None]) & (tree.tokens == tokens[:, None])
        onward = matches.any(1) & (state.running(live) >= 0) & (depth + 1 < most)
        return state, depth + 1, only(onward, matches.argmax(1).astype(jnp.int32)), trail

    top_shape, starts = (n, most, state.limits.logprobs), take(state.lengths, slots)
    trail = (
        jnp.full((n, most), -1),
        jnp.full(top_shape, -jnp.inf, jnp.float32),
        jnp.full(top_shape, -1),
    )
    start: Walk = state, jnp.int32(0), only(state.running(slots) >= 0, jnp.zeros_like(slots)), trail
    state, _, _, (path, top_log_probs, top_tokens) = repeat(
        lambda c: (c[2] >= 0).any(), visit, start, most
    )

    count = (path >= 0).sum(1, dtype=jnp.int32)
    state, tokens = publish(state, slots, count, most)
    log_probs = jnp.where(
        path >= 0, state.log_probs[slots[:, None], starts[:, None] + jnp.arange(most)], 0
    )
    status = jnp.where(slots >= 0, take(state.status, slots), 0)
    return state, Emitted(tokens, count, status, log_probs, top_tokens, top_log_probs, path)


def step(
    state: State,
    logits: Float[Array, "n *tokens columns"] | Sequence[Float[Array, "*tokens columns"]],
    batch_slots: Slots | None = None,
    *,
    drafts: Int32[Array, "n tokens-1"] | None = None,
) -> tuple[State, Emitted]:
    """Decode from any model's logits: f32, f16 or bf16, as one array or one per request.

    Row i belongs to `batch_slots[i]`, by default slot i, and other slots stay as they are. With
    several logits per request, position t + 1 is used only if position t chose `drafts[:, t]`.
    """
    stacked = jnp.stack(logits) if isinstance(logits, Sequence) else jnp.asarray(logits)
    n, columns = len(stacked), stacked.shape[-1]
    slots = jnp.asarray(jnp.arange(n) if batch_slots is None else batch_slots, jnp.int32)
    tree = Tree.roots(n, 1) if drafts is None else Tree.chain(jnp.asarray(drafts))
    nodes = tree.tokens.shape[1]
    if stacked.ndim not in (2, 3) or stacked.size != n * nodes * columns or slots.shape != (n,):
        raise ValueError(
            f"logits of shape {stacked.shape} do not fit "
            f"{len(slots)} slots with {nodes - 1} drafts each"
        )
    return walk(
        state, stacked.reshape(-1, columns), slots, jnp.arange(n, dtype=jnp.int32) * nodes, tree
    )
