"""What draft models and heads share: logits as candidates, their workspace rows, and lookup."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from jax_spec.decode.params import GREEDY_BELOW
from jax_spec.decode.token import choose, position_keys, temper
from jax_spec.drafters.evidence import anticipate, merge
from jax_spec.drafters.growing import Growing
from jax_spec.drafters.interface import Context, Sizes, Verdict
from jax_spec.drafters.lookup import Lookup
from jax_spec.kernels import noise
from jax_spec.kernels.cache import find_cells
from jax_spec.kernels.native import on_cpu_path, when
from jax_spec.kernels.select import Logits, read_rows, top_log_probs
from jax_spec.pytree import only, pick, put, pytree, static, take
from jax_spec.tree import Candidates, Choices, Frontier, Source
from jax_spec.workspace import Workspace

PerNode = Int32[Array, "n width"]

SHARPNESS = 1.9
YIELD = 1.4  # tokens that a pass opens up below a node that is accepted, with the passes after it


@pytree
class NeuralState:
    workspace: Workspace
    held: Int32[Array, "slots entries"]  # the workspace slot of each entry of the working tree
    lookup: Any  # its state, or None
    own: Any
    passes: Int32[Array, ""]  # of the network, for the present trees

    def release(self, slots: Int32[Array, " n"]) -> "NeuralState":
        workspace = self.workspace.free(only(slots[:, None] >= 0, take(self.held, slots)))
        return replace(self, workspace=workspace, held=put(self.held, slots, -1))

    def claim(
        self,
        slots: Int32[Array, " n"],
        entries: Int32[Array, " width"],
        wanted: Bool[Array, "n width"],
    ) -> tuple["NeuralState", PerNode]:
        """The workspace slots of these entries, allocated where they have none yet."""
        rows = only(wanted, slots[:, None])
        before = self.held[rows, entries]
        workspace, fresh = self.workspace.allocate((rows >= 0) & (before < 0))
        held = self.held.at[only(fresh >= 0, rows), entries].set(
            fresh, mode="drop", wrap_negative_indices=False
        )
        claimed = only(rows >= 0, jnp.maximum(before, fresh))
        return replace(self, workspace=workspace, held=held), claimed


@pytree
class Neural(Growing):
    """A network that gives logits for frontier nodes. Subclasses define `predict`."""

    lookup: Lookup | None  # a second source for the same tree
    choices: Choices | None = static()
    levels: int = static()  # the deepest level that the network drafts
    width: int = static()
    children: int = static()  # candidates that it offers per node

    @property
    def depth(self) -> int:  # type: ignore[override]
        """Lookup may go on below the network, unless every level costs a pass, as on a GPU."""
        return max(self.levels, self.lookup.depth if self.lookup and on_cpu_path() else 0)

    @property
    def fanout(self) -> int:  # type: ignore[override]
        """The candidates of both sources."""
        return self.children + (self.lookup.fanout if self.lookup else 0)

    @property
    def entries(self) -> int:
        """The size of the working tree."""
        return 1 + (self.levels - 1) * self.width

    @property
    def vocabulary(self) -> Int32[Array, " draft_vocab"] | None:
        """The target's id for each logit, if they differ."""
        return None

    def start(self, sizes: Sizes, own: Any = (), hidden_size: int = 0) -> NeuralState:
        """The state, with the subclass's `own` and a workspace with rows of `hidden_size`."""
        if sizes.sampled and self.choices and self.choices.skips_ranks:
            raise ValueError("rejection sampling needs choices whose ranks have no gaps")
        slots = sizes.layout.slots
        workspace = Workspace.init(
            slots * self.entries,
            vocab_size=sizes.vocab_size * sizes.sampled,
            hidden_size=hidden_size,
        )
        return NeuralState(
            workspace,
            jnp.full((slots, self.entries), -1, jnp.int32),
            self.lookup and self.lookup.init(sizes),
            own,
            jnp.int32(0),
        )

    def workspace(self, state: NeuralState) -> Workspace:
        return state.workspace

    def passes(self, state: NeuralState) -> Int32[Array, ""]:
        return state.passes

    def reset(self, state: NeuralState, slots: Int32[Array, " n"]) -> NeuralState:
        return replace(
            state.release(slots), lookup=self.lookup and self.lookup.reset(state.lookup, slots)
        )

    def commit(self, state: NeuralState, verdict: Verdict, context: Context) -> NeuralState:
        lookup = self.lookup and self.lookup.commit(state.lookup, verdict, context)
        return replace(state.release(context.slots), lookup=lookup, passes=jnp.int32(0))

    def predict(
        self, state: NeuralState, context: Context, frontier: Frontier, wanted: Bool[Array, " n"]
    ) -> tuple[NeuralState, Logits, PerNode]:
        """Logits, and each frontier node's row in them, or -1. Only `wanted` should cost."""
        raise NotImplementedError

    def prospects(
        self, frontier: Frontier, copied: Float32[Array, "n width"]
    ) -> Float32[Array, "n width"]:
        """The tokens that a pass might gain, given the chance that lookup continues each node."""
        return frontier.probs

    def expand(
        self, state: NeuralState, context: Context, frontier: Frontier
    ) -> tuple[NeuralState, Candidates]:
        copied, covered = None, jnp.zeros_like(frontier.probs)
        if self.lookup and state.lookup:
            _, copied = self.lookup.expand(state.lookup, context, frontier)
            believed = context.calibration.correct(copied, context.decode, context.slots)
            covered = believed.probs.max(-1)
        gains = jnp.maximum(YIELD * self.prospects(frontier, covered) - frontier.bar[:, None], 0)
        # Drawn children must not decide whether their elders get children: that would bias them.
        always = context.sizes.sampled or not on_cpu_path()
        pays = always | (gains.sum() >= context.prices.draft_pass)
        wanted = pays & (frontier.level < self.levels) & (frontier.probs[:, 0] > 0)
        last_row = take(context.decode.lengths, context.slots) - 1 + frontier.entries[-1]
        wanted &= find_cells(context.tables, last_row[:, None])[:, 0] >= 0

        def consult(carry: tuple[NeuralState, Candidates]) -> tuple[NeuralState, Candidates]:
            state, found = self._consult(carry[0], context, frontier, wanted)
            return replace(state, passes=state.passes + wanted.any()), found

        # At the root, a network may have text to catch up on even if it drafts nothing.
        none = jnp.full((*frontier.probs.shape, self.children), -1, jnp.int32)
        nothing = Candidates.of(none, jnp.zeros(none.shape), Source.MODEL)
        state, found = when(wanted.any() | (frontier.level == 0), consult, (state, nothing))
        if copied is None:
            return state, found
        return state, found.beside(copied) if context.sizes.sampled else merge(found, copied)

    def _consult(
        self, state: NeuralState, context: Context, frontier: Frontier, wanted: Bool[Array, " n"]
    ) -> tuple[NeuralState, Candidates]:
        state, logits, rows = self.predict(state, context, frontier, wanted)
        rows = only(wanted[:, None] & (frontier.probs > 0), rows)
        best = self._likeliest(context, frontier, logits, rows)
        if not context.sizes.sampled:
            return state, best
        state, drawn = self._draw(state, context, frontier, logits, rows)
        greedy = take(context.decode.settings.greedy, context.slots)
        return state, jax.tree.map(functools.partial(jnp.where, greedy[:, None, None]), best, drawn)

    def _columns(self, context: Context, logits: Logits) -> int:
        return min(logits.shape[1], context.sizes.vocab_size)

    def _by_token(
        self, context: Context, logits: Logits, rows: PerNode
    ) -> Float32[Array, "nodes vocab"]:
        """Each node's logits under the target's ids, and -inf for those that the network lacks."""
        vocab, columns = context.sizes.vocab_size, self._columns(context, logits)
        own = read_rows(logits, rows.ravel(), columns)
        if self.vocabulary is None:
            return jnp.pad(own, [(0, 0), (0, vocab - columns)], constant_values=-jnp.inf)
        return jnp.full((len(own), vocab), -jnp.inf).at[:, self.vocabulary].set(own)

    def _likeliest(
        self, context: Context, frontier: Frontier, logits: Logits, rows: PerNode
    ) -> Candidates:
        log_probs, tokens = top_log_probs(
            logits, rows.ravel(), self.children, self._columns(context, logits)
        )
        if self.vocabulary is not None:
            tokens = only(tokens >= 0, take(self.vocabulary, tokens))
        sampling = ~take(context.decode.settings.greedy, context.slots)
        slots = only((rows >= 0) & sampling[:, None], context.slots[:, None]).ravel()

        def with_own_pick() -> tuple[Array, Array]:
            """When hot, the noise often lifts a token from far down. It takes the last place."""
            text = context.decode
            own = temper(text, self._by_token(context, logits, rows), slots)
            picked = choose(text, own, slots, ahead=frontier.level)[:, None]
            behind = pick(own.scores, picked) * take(text.settings.temperature, slots)[:, None]
            new = (picked >= 0) & (tokens != picked).all(1, keepdims=True)
            place = new & (jnp.arange(self.children) == self.children - 1)
            return (
                jnp.where(place, log_probs[:, :1] + behind, log_probs),
                jnp.where(place, picked, tokens),
            )

        if not context.sizes.sampled and self.choices is None:  # those go by rank
            log_probs, tokens = lax.cond(
                (slots >= 0).any(), with_own_pick, lambda: (log_probs, tokens)
            )
        tokens, probs = (x.reshape(*rows.shape, -1) for x in (tokens, jnp.exp(log_probs)))
        return Candidates.of(
            tokens, anticipate(context, frontier.level, tokens, probs, SHARPNESS), Source.MODEL
        )

    def _draw(
        self,
        state: NeuralState,
        context: Context,
        frontier: Frontier,
        logits: Logits,
        rows: PerNode,
    ) -> tuple[NeuralState, Candidates]:
        """Children drawn without replacement, scored by rank so that none decides its own fate."""
        vocab = context.sizes.vocab_size
        temperature = take(context.decode.settings.temperature, context.slots).clip(GREEDY_BELOW)
        own = self._by_token(context, logits, rows).reshape(*rows.shape, vocab)
        q = jax.nn.softmax(own / temperature[:, None, None])
        state, slots = state.claim(context.slots, frontier.entries, rows >= 0)
        state = replace(state, workspace=state.workspace.scatter_probs(slots, q))

        # Noise of its own for every node: sharing the target's would bias the ratio test.
        keys = noise.fold(
            position_keys(context.decode, context.slots)[:, None], frontier.entries[None, :]
        )
        scores, tokens = lax.top_k(
            jnp.log(q) + noise.gumbel(keys, jnp.arange(vocab)), min(self.children, vocab)
        )
        tokens = only((scores > -jnp.inf) & (slots >= 0)[..., None], tokens)
        tokens = jnp.pad(
            tokens, [(0, 0), (0, 0), (0, self.children - tokens.shape[2])], constant_values=-1
        )
        priors = jnp.broadcast_to(
            np.float32(0.6 / np.arange(1, self.children + 1) ** 2), tokens.shape
        )
        return state, replace(
            Candidates.of(tokens, priors, Source.MODEL),
            drawn_from=jnp.broadcast_to(slots[..., None], tokens.shape),
        )
