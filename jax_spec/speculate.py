"""One speculative step: forward, verify, commit, draft. The next tree lives in the state."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from jax_spec import decode, ragged, verify
from jax_spec.drafters import Context, Costs, Drafter, NoDraft, Sizes, Verdict
from jax_spec.drafters.calibration import Calibration
from jax_spec.drafters.pricing import FIRST_GAINS, LIKELY_ANSWER, Gains, Market, Prices
from jax_spec.models import Model
from jax_spec.pytree import only, pick, put, pytree, static, take
from jax_spec.ragged import BLOCK, Batch, Layout, Sequences
from jax_spec.tree import Source, Tree, TreeBuffers

Slots = Int32[Array, " n"]


@pytree
class State:
    """All that one step hands to the next. Donate it."""

    sizes: Sizes = static()
    rule: verify.Rule = static()
    decode: decode.State
    cache: Any  # the model's
    tables: Int32[Array, "slots table"]  # each slot's cache blocks, padded with -1
    seen: Int32[Array, " slots"]  # tokens in the cache
    trees: TreeBuffers
    draft: Any  # the drafter's
    calibration: Calibration
    gains: Gains
    failed: Bool[Array, ""]  # a pass was incomplete, so its step emitted nothing
    # If given, each pass writes its logits here. As a temporary, a CPU would map them anew.
    logits: Float32[Array, "logit_rows vocab"] | None = None


@pytree
class Info:
    """What a step did, which the next does not need."""

    emitted: decode.Emitted
    drafted: Int32[Array, "sources depth"]  # row 0 counts all drafts, then one row per `Source`
    accepted: Int32[Array, "sources depth"]
    expert_counts: Int32[Array, "layers experts"] | None


def step(
    model: Model,
    drafter: Drafter,
    state: State,
    slots: Slots | None = None,
    *,
    rows: int | None = None,
    costs: Costs | None = None,
) -> tuple[State, Info]:
    """Advance the given slots, or all: each reads on in its prompt, or emits at least one token.

    The pass has room for `rows` rows, by default a full tree for each slot. `costs` cuts the
    trees down to the nodes that repay their rows.
    """
    slots = jnp.arange(len(state.seen), dtype=jnp.int32) if slots is None else jnp.asarray(slots)
    rows = rows or len(slots) * max(state.sizes.tree_size, 4)
    market = _market(state, slots, costs)

    batch, trees = schedule(model, state, slots, rows, drafter, market)
    cache, output = model.forward(state.cache, batch, drafter.taps)

    sequences, sound = batch.sequences, jnp.logical_not(output.failed)
    text, emitted = verify.accept(
        state.rule,
        state.decode,
        output.logits,
        only((sequences.n_nodes > 0) & sound, slots),
        sequences.logit_starts + sequences.n_logits - sequences.n_nodes,
        trees.tree.first(sequences.n_nodes),
        drafter.workspace(state.draft),
        most=min(state.sizes.tree_size, drafter.max_depth + 1),
    )

    moved, verdict = only(sound, sequences.slots), Verdict(text, batch, output, trees.tree, emitted)
    calibration, drafted, accepted = _review(state.calibration, verdict, trees.offsets)
    state = replace(
        state,
        decode=text,
        cache=model.commit(cache, batch, emitted.path),
        seen=put(state.seen, moved, sequences.roots + emitted.count),
        calibration=calibration,
        failed=state.failed | output.failed,
        logits=None if state.logits is None else output.logits,
    )

    context = _context(model, state, moved, rows, market.prices(state.sizes.tree_size, rows))
    draft = drafter.commit(state.draft, verdict, context)
    draft = drafter.reset(draft, only(context.slots < 0, moved))
    draft, next_trees = _propose(drafter, draft, state.trees, moved, context)
    gains = _next_gains(market, drafter, verdict, context, draft)
    state = replace(state, draft=draft, trees=next_trees, gains=gains)
    return state, Info(emitted, drafted, accepted, output.expert_counts)


def run(
    model: Model,
    drafter: Drafter,
    state: State,
    *,
    rows: int | None = None,
    costs: Costs | None = None,
) -> tuple[State, Int32[Array, ""]]:
    """Step in a `while_loop` until no request can go on. Also returns the number of steps."""

    def unfinished(carry: tuple[State, Array]) -> Array:
        state, slots = carry[0], jnp.arange(len(carry[0].seen))
        can_read = state.seen < jnp.minimum(state.decode.lengths, _room(state, slots))
        return ((state.decode.running(slots) >= 0) & can_read).any() & ~state.failed

    def once(carry: tuple[State, Array]) -> tuple[State, Array]:
        return step(model, drafter, carry[0], rows=rows, costs=costs)[0], carry[1] + 1

    return lax.while_loop(unfinished, once, (state, jnp.int32(0)))


def cache_length(drafter: Drafter, max_len: int, tree_size: int) -> int:
    """The cache rows that a sequence may use: its text, and a tree or the drafter's work on one."""
    return max_len + max(tree_size, drafter.lookahead)


def init(
    model: Model,
    drafter: Drafter,
    text: decode.State,
    *,
    tree_size: int = 16,
    rule: verify.Rule = verify.walk,
    blocks: int | None = None,
) -> State:
    """Wrap a decode state, which may already hold requests.

    By default each slot owns enough cache for `max_len` tokens. With `blocks`, the slots share
    that many, and the caller hands them out through `state.tables`.
    """
    slots, tree_size = len(text.lengths), tree_size if drafter.max_depth else 1
    layout = Layout(slots, cache_length(drafter, text.limits.max_len, tree_size), 0)
    owned = jnp.arange(slots * layout.table_width, dtype=jnp.int32).reshape(slots, -1)
    sizes = Sizes(
        replace(layout, blocks=blocks or owned.size),
        text.limits.vocab_size,
        tree_size,
        rule.reads_children,
    )
    return State(
        sizes=sizes,
        rule=rule,
        decode=text,
        cache=model.init_cache(sizes.layout),
        tables=jnp.full_like(owned, -1) if blocks else owned,
        seen=jnp.zeros(slots, jnp.int32),
        trees=TreeBuffers.init(slots, tree_size),
        draft=drafter.init(sizes),
        calibration=Calibration.init(),
        gains=jnp.array(FIRST_GAINS, jnp.float32),
        failed=jnp.bool_(False),
    )


def check(drafter: Drafter, state: State) -> None:
    """On the host: raise a `RuntimeError` for any failure that a step has recorded."""
    if workspace := drafter.workspace(state.draft):
        workspace.check()
    if state.failed:
        raise RuntimeError("a pass needed more atoms than it had room for: raise max_atoms")
    for slot, status in enumerate(state.decode.status.tolist()):
        if error := decode.Status(status).error:
            raise RuntimeError(f"slot {slot} failed: {error}")
        if status == decode.Status.RUNNING and state.decode.lengths[slot] == 0:
            raise RuntimeError(f"slot {slot} cannot start: its prompt is empty")


def admit(drafter: Drafter, state: State, slots: Slots, requests: decode.Requests) -> State:
    """Put new requests into slots, whose earlier tenants need not have finished."""
    slots = jnp.asarray(slots)
    return rewind(
        drafter, replace(state, decode=decode.setup(state.decode, slots, requests)), slots, 0
    )


def rewind(drafter: Drafter, state: State, slots: Slots, seen: Int32[Array, " n"] | int) -> State:
    """Declare that the cache holds just `seen` tokens of these slots, and drop their drafts."""
    trees, draft = state.trees.clear(slots), drafter.reset(state.draft, slots)
    return replace(state, seen=put(state.seen, slots, seen), trees=trees, draft=draft)


def _room(state: State, slots: Slots) -> Int32[Array, " n"]:
    """The cache rows that each slot has blocks for."""
    return jnp.minimum(
        BLOCK * (take(state.tables, slots) >= 0).sum(1, dtype=jnp.int32), state.sizes.layout.length
    )


def _market(state: State, slots: Slots, costs: Costs | None) -> Market:
    if costs is None or state.rule.reads_children:
        costs = Costs.flat(prompt_logits=costs is None or costs.logit_row is not None)
    return Market.of(costs, state.decode, slots, state.gains)


def schedule(
    model: Model,
    state: State,
    slots: Slots,
    rows: int,
    drafter: Drafter | None = None,
    market: Market | None = None,
) -> tuple[Batch, TreeBuffers]:
    """Lay out one pass: a row for each running request, then prompt chunks, then drafts."""
    drafter, market = drafter or NoDraft(), market or _market(state, slots, None)
    text, seen, nodes = state.decode, take(state.seen, slots), state.sizes.tree_size
    unread = jnp.where(text.running(slots) >= 0, take(text.lengths, slots) - seen, 0)
    room = jnp.minimum(_room(state, slots) - seen, model.max_chunk or rows)
    granted = ragged.split_fuse(jnp.minimum(unread, room), rows)
    at_root = (granted > 0) & (granted == unread)

    trees, remaining = state.trees.pack(slots, at_root & (unread == 1)), take(text.remaining, slots)

    def worthwhile() -> Array:
        usable = (trees.tree.parents >= 0) & (jnp.arange(nodes) < room[:, None])
        probs = jnp.where(usable & (trees.offsets < remaining[:, None]), trees.tree.probs, 0)
        seconds = market.step(jnp.arange(rows + 1)) + market.drafting(drafter.passes(state.draft))
        return at_root + ragged.worthwhile_drafts(probs[:, 1:], granted.sum(), seconds, rows)

    n_nodes = lax.cond(_has_drafts(trees.tree), worthwhile, lambda: at_root.astype(jnp.int32))
    n_chunk, n_logits, logit_rows = granted - at_root, n_nodes, min(rows, len(slots) * nodes)
    if drafter.prompt_gain and market.costs.logit_row is not None:
        # The drafter sees logits for as much of the prompt's end as the answer will repay.
        answer = jnp.minimum(remaining, LIKELY_ANSWER) * market.plain / market.requests
        saved = answer * drafter.prompt_gain * market.prices(nodes, rows).cheapness
        wanted = saved / market.costs.logit_row
        n_logits += jnp.clip(wanted - (unread - granted), 0, n_chunk).astype(jnp.int32)
        logit_rows = rows
    if state.logits is not None:
        if len(state.logits) < logit_rows:
            raise ValueError(f"state.logits needs {logit_rows} rows, and has {len(state.logits)}")
        logit_rows = len(state.logits)

    tables, none = take(state.tables, slots), jnp.zeros_like(slots)
    sequences = Sequences(only(granted > 0, slots), tables, seen, n_chunk, n_nodes, none, n_logits)
    tokens = lax.dynamic_update_slice(trees.tree.tokens, text.recent(slots, 1), (0, 0))
    batch = ragged.pack(sequences, text.ids, tokens, trees.masks, rows=rows, logit_rows=logit_rows)
    return batch, trees


def _next_gains(
    market: Market, drafter: Drafter, verdict: Verdict, context: Context, draft: Any
) -> Gains:
    sequences, counts = verdict.batch.sequences, verdict.emitted.count
    rows, drafts = sequences.n_tokens.sum(), jnp.maximum(sequences.n_nodes - 1, 0).sum()
    extra_time = market.step(rows) - market.step(rows - drafts)
    extra_time += context.prices.active * market.drafting(drafter.passes(draft))
    fresh = (counts > 0) & (take(verdict.decode.generated, sequences.slots) == counts)
    return market.next_gains(counts, fresh.sum(), extra_time)


def _context(model: Model, state: State, slots: Slots, rows: int, prices: Prices) -> Context:
    slots = state.decode.running(slots)
    lengths, seen = take((state.decode.lengths, state.seen), slots)
    ready = (slots >= 0) & (seen + 1 == lengths) & (lengths <= _room(state, slots))
    ready &= take(state.decode.generated, slots) > 0  # so that chunking cannot change the trees
    tables = take(state.tables, slots)
    return Context(
        state.sizes, rows, model, state.decode, slots, ready, tables, state.calibration, prices
    )


def _has_drafts(tree: Tree) -> Bool[Array, ""]:
    """Without any, a step skips their bookkeeping, which is 3% of a small model's time."""
    return (tree.parents[:, 1:2] >= 0).any()


def _propose(
    drafter: Drafter, draft: Any, trees: TreeBuffers, slots: Slots, context: Context
) -> tuple[Any, TreeBuffers]:
    def grown(draft: Any) -> tuple[Any, TreeBuffers]:
        draft, tree = drafter.propose(draft, context)
        return draft, trees.unpack(slots, tree, context.sizes.vocab_size)

    def bare(draft: Any) -> tuple[Any, TreeBuffers]:
        return draft, trees.clear(slots)

    return lax.cond(context.prices.active, grown, bare, draft)


def _review(
    calibration: Calibration, verdict: Verdict, depths: Int32[Array, "n nodes"]
) -> tuple[Calibration, Array, Array]:
    """Learn from how the drafts fared, and count those verified and accepted as `Info` does."""
    sequences, path, flags = verdict.batch.sequences, verdict.emitted.path, jnp.array([0, *Source])

    def reviewed() -> tuple[Calibration, Array, Array]:
        tree = verdict.tree.first(sequences.n_nodes)
        from_source = (tree.sources[..., None] & flags == flags) & (tree.parents >= 0)[..., None]
        drafted = from_source[..., None] & (depths[..., None, None] == jnp.arange(path.shape[1]))
        accepted = pick(drafted, path)  # padding reads the root, which is no draft
        learnt = calibration.learn(verdict.tree, verdict.emitted, verdict.decode, sequences.slots)
        return learnt, drafted.sum((0, 1), dtype=jnp.int32), accepted.sum((0, 1), dtype=jnp.int32)

    none = jnp.zeros((len(flags), path.shape[1]), jnp.int32)
    return lax.cond(_has_drafts(verdict.tree), reviewed, lambda: (calibration, none, none))
