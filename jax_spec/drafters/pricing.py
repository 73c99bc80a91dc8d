"""What drafting costs in time, and so what a draft must gain in tokens to be worth making."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from jax_spec import decode
from jax_spec.kernels.native import on_cpu_path
from jax_spec.pytree import pytree, static, take

Scalar = Float32[Array, ""]
# Recent tokens per request and step, net of all that drafting cost: when greedy and when sampling,
# for each of the `BATCHES`.
Gains = Float32[Array, "2 batches"]

DEAR = 0.5  # where a row costs this share of a token, only sure copies pay, and nothing is invested
HOPELESS = 0.7  # and at this share, not even building a tree
LIKELY_ANSWER = 256  # tokens that an investment may count on, however many a request allows
DRAFT_ROWS = 4  # for each request, in a typical pass of a drafter's network
FURTHER_TREE = 0.12  # what each further tree of a step costs a CPU, relative to the first
SLOWEST = 0.3  # a batch ends with its slowest request, which gains 1 / √n of the mean, or this
PACE_PER_GAIN = 0.6  # the gain is per step, and steps that draft are longer

BATCHES = 1, 2, 4, 7, 13  # the fewest requests in each
FIRST_GAINS = np.array([[0.3], [0.05]]) / BATCHES
FORGETTING = 0.05
CURIOSITY = 0.0003  # a drafter that loses is retried for CURIOSITY / FORGETTING of the time
FRESH_CREDIT = 0.015  # a new request may be easier than the last


@pytree
class PassCost:
    """The time of one pass of a network."""

    by_rows: Float32[Array, " rows"]  # from 0 rows on, with nothing in the cache
    per_key: Scalar | float = 0.0  # to read one cached token
    per_score: Scalar | float = 0.0  # for one row to attend to it

    def __call__(self, rows: Array, requests: Array, context: Array) -> Float32[Array, "..."]:
        """For requests that have `context` cached tokens on average."""
        attention = requests * self.per_key + rows * self.per_score
        return take(self.by_rows, rows) + context * attention


@pytree
class Costs:
    """Times in any one unit. The Engine measures them."""

    target: PassCost
    draft: PassCost
    building: Scalar | float  # one request's tree, without the passes of a network
    logit_row: Scalar | float | None  # logits for one token of a prompt; None forbids them

    @classmethod
    def flat(cls, prompt_logits: bool = True) -> "Costs":
        """Each step takes 1 and drafting is free, so trees are as large as they may be."""
        return cls(
            PassCost(jnp.ones(1)), PassCost(jnp.zeros(1)), 0.0, 0.01 if prompt_logits else None
        )


@pytree
class Prices:
    """What one step's requests would emit, all together, in the time that each thing takes."""

    active: Bool[Array, ""]  # whether to draft at all
    cheapness: Scalar  # from 1 where rows are free, to 0 where they are `DEAR` or drafting rests
    floors: Float32[Array, " nodes"]  # the chance that each node of a tree needs to repay its row
    draft_pass: Scalar
    draft_token: Scalar  # for the drafter's network to read one token of a prompt


@pytree
class Market:
    """The costs, as they are for the requests of one step."""

    costs: Costs
    requests: Int32[Array, ""]  # at least 1
    context: Scalar  # their mean length
    sampling: Bool[Array, ""]
    gains: Gains
    lanes: int = static()  # the requests that the step has room for, each of which gets a tree

    @classmethod
    def of(
        cls, costs: Costs, text: decode.State, slots: Int32[Array, " n"], gains: Gains
    ) -> "Market":
        """For the requests that run in these slots."""
        running = text.running(slots) >= 0
        count = jnp.maximum(running.sum(), 1)
        context = jnp.where(running, take(text.lengths, slots), 0).sum() / count
        sampling = (running & ~take(text.settings.greedy, slots)).any()
        return cls(costs, count, context, sampling, gains, len(slots))

    @property
    def kind(self) -> tuple[Array, Array]:
        """Where steps like this one have their gain."""
        return self.sampling.astype(int), (self.requests >= np.array(BATCHES[1:])).sum()

    @property
    def gain(self) -> Scalar:
        """For requests like these."""
        return self.gains[self.kind]

    def step(self, rows: Array) -> Float32[Array, "..."]:
        """The time of a target pass with this many rows."""
        return self.costs.target(rows, self.requests, self.context)

    @property
    def plain(self) -> Scalar:
        """The time of a step without drafts."""
        return self.step(self.requests)

    def drafting(self, passes: Array | int) -> Scalar:
        """The time to build all trees, with this many passes of the drafter's network."""
        one = self.costs.draft(DRAFT_ROWS * self.requests, self.requests, self.context)
        further = FURTHER_TREE * (self.lanes - 1) if on_cpu_path() else 0
        return self.costs.building * (1 + further) + passes * one

    def prices(self, nodes: int, rows: int) -> Prices:
        """For trees of up to `nodes` nodes, in a step that has room for `rows`."""
        pace = (1 + PACE_PER_GAIN * jnp.maximum(self.gain, 0)) / self.plain  # of each request
        steps = self.step(self.requests * jnp.arange(1, nodes + 1))
        floors = lax.cummax(pace * jnp.diff(steps, prepend=steps[:1]))
        draft, everyone = self.costs.draft, pace * self.requests
        per_token = draft.by_rows[-1] / len(draft.by_rows) + self.context / 2 * draft.per_score
        active = (self.gain >= 0) & (floors[:2].max() < HOPELESS) & (self.requests < rows)
        cheapness = active * jnp.maximum(1 - floors[:2].max() / DEAR, 0)
        one_pass = self.drafting(1) - self.drafting(0)
        return Prices(active, cheapness, floors, everyone * one_pass, everyone * per_token)

    def next_gains(
        self, counts: Int32[Array, " n"], fresh: Int32[Array, ""], extra_time: Scalar
    ) -> Gains:
        """After a step that emitted `counts` tokens, `fresh` of them the first of an answer.

        A running mean. Below 0 drafting rests, and the gain creeps up until the next try.
        """
        accepted = jnp.maximum(counts - 1, 0).sum() / self.requests
        net = accepted * jnp.maximum(self.requests**-0.5, SLOWEST) - extra_time / self.plain
        change = FORGETTING * (net - jnp.maximum(self.gain, 0)) + CURIOSITY
        change = counts.any() * change + FRESH_CREDIT * fresh / self.requests
        return self.gains.at[self.kind].add(change)
