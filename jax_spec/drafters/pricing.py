"""What drafting costs in time, and so what a draft must gain in tokens to be worth making."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from jax_spec.pytree import pytree, take

Scalar = Float32[Array, ""]

HOPELESS = 0.7  # where a row costs this share of a token, even building a tree does not pay
LIKELY_ANSWER = 256  # tokens that an investment may count on, however many a request allows
FRESH_GAIN = 0.15  # the least that drafting is credited with when a request arrives
FORGETTING = 0.1
CURIOSITY = 0.001  # a tenth of the share of time that goes to retrying a drafter that loses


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
    building: Scalar | float  # a step's trees, without the passes of a network
    logit_row: Scalar | float | None  # logits for one token of a prompt; None forbids them

    @classmethod
    def flat(cls, logit_row: Scalar | float | None = 0.01) -> "Costs":
        """Each step takes 1 and drafting is free, so trees are as large as they may be."""
        return cls(PassCost(jnp.ones(1)), PassCost(jnp.zeros(1)), 0.0, logit_row)


@pytree
class Prices:
    """What one step's requests would emit, all together, in the time that each thing takes."""

    active: Bool[Array, ""]  # whether to draft at all
    floors: Float32[Array, " nodes"]  # the chance that each node of a tree needs to repay its row
    draft_pass: Scalar
    draft_token: Scalar  # for the drafter's network to read one token of a prompt

    @property
    def floor(self) -> Scalar:
        """That of the first draft. It is 1 while drafting rests."""
        return jnp.where(self.active, self.floors[min(1, len(self.floors) - 1)], 1)


@pytree
class Market:
    """The costs, as they are for the requests of one step."""

    costs: Costs
    requests: Int32[Array, ""]  # at least 1
    context: Scalar  # their mean length
    gain: Scalar  # recent tokens per request and step, net of all that drafting cost

    def step(self, rows: Array) -> Float32[Array, "..."]:
        """The time of a target pass with this many rows."""
        return self.costs.target(rows, self.requests, self.context)

    @property
    def plain(self) -> Scalar:
        """The time of a step without drafts."""
        return self.step(self.requests)

    def drafting(self, passes: Array | int) -> Scalar:
        """The time to build all trees, with this many passes of the drafter's network."""
        one = self.costs.draft(4 * self.requests, self.requests, self.context)
        return self.costs.building + passes * one

    def prices(self, nodes: int) -> Prices:
        """For trees of up to `nodes` nodes."""
        pace = (1 + 0.6 * jnp.maximum(self.gain, 0)) / self.plain  # of each request
        steps = self.step(self.requests * jnp.arange(1, nodes + 1))
        floors = lax.cummax(pace * jnp.diff(steps, prepend=steps[:1]))
        draft, everyone = self.costs.draft, pace * self.requests
        per_token = draft.by_rows[-1] / len(draft.by_rows) + self.context / 2 * draft.per_score
        active = (self.gain >= 0) & (floors[:2].max() < HOPELESS)
        one_pass = self.drafting(1) - self.drafting(0)
        return Prices(active, floors, everyone * one_pass, everyone * per_token)

    def next_gain(self, accepted: Array, extra_time: Scalar) -> Scalar:
        """A running mean. Below 0 drafting rests, and the gain creeps up until the next try."""
        net = accepted / self.requests - extra_time / self.plain
        return self.gain + FORGETTING * (net - jnp.maximum(self.gain, 0)) + CURIOSITY
