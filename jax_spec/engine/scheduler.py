"""Decides which requests run, and which cache blocks they hold. It touches no device."""

import enum
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jax_spec.engine.blocks import BlockPool, extend_digests
from jax_spec.ragged import BLOCK


class Kind(enum.Enum):
    """Jobs of one kind share a step."""

    SAMPLE = enum.auto()
    BEAMS = enum.auto()
    SCORE = enum.auto()


@dataclass(eq=False)
class Job:
    """One completion, one beam search, or one text to score."""

    kind: Kind
    tokens: list[int]  # the prompt, then the output so far
    max_length: int
    width: int = 1  # slots that it takes
    owner: Any = None
    started: bool = False  # it, or a sibling, has met the present weights
    slots: list[int] = field(default_factory=list)
    blocks: list[list[int]] = field(default_factory=list)  # per slot; empty for a dead beam
    seen: int = 0  # tokens in the cache
    digests: list[bytes] = field(default_factory=list)
    prompt_length: int = field(init=False)
    prompt_hash: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length, self.prompt_hash = len(self.tokens), hash(tuple(self.tokens))

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.seen

    @property
    def most_blocks(self) -> int:
        """What it needs to run to its end alone. Beams share the full blocks of their prompt."""
        shared = self.prompt_length // BLOCK
        return shared + self.width * (blocks_for(self.max_length) - shared)


@dataclass
class Plan:
    """What to tell the device, in this order, before its next step."""

    entering: list[Job] = field(default_factory=list)  # their slots need setting up
    placed: list[Job] = field(default_factory=list)  # they have new blocks, holding `seen` tokens
    copies: list[tuple[int, int]] = field(default_factory=list)  # from one block to another
    preemptions: int = 0


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class Scheduler:
    """First come, first served. When blocks run out, the youngest job gives up its own."""

    def __init__(
        self,
        pool: BlockPool,
        slots: int,
        table_width: int,
        token_budget: int,
        lookahead: int,
        prefix_caching: bool = True,
    ) -> None:
        self.pool, self.token_budget, self.lookahead = pool, token_budget, lookahead
        self.prefix_caching = prefix_caching
        self.tables = np.empty((slots, table_width), np.int32)
        self.clear()

    def clear(self) -> None:
        """Forget every job and every block."""
        self.pool = self.pool.blank()
        self.tables[:] = -1
        self.free_slots = list(reversed(range(len(self.tables))))
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._prompts = Counter[int]()

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def is_steady(self) -> bool:
        """Whether every job is sampling, and none could join them."""
        sampling = all(job.kind is Kind.SAMPLE and job.unread == 1 for job in self.running)
        return sampling and not (self.waiting and (self.free_slots or self.waiting[0].slots))

    def is_serving(self, job: Job) -> bool:
        """Whether a job with the same prompt is here."""
        return self._prompts[job.prompt_hash] > 0

    def check(self, job: Job) -> None:
        """Refuse a job that could never finish."""
        if job.width > len(self.tables):
            raise ValueError(
                f"num_beams is {job.width}, and the Engine has {len(self.tables)} slots"
            )
        if job.most_blocks > self.pool.size:
            raise ValueError(
                f"this request may need {job.most_blocks * BLOCK} tokens of cache, and there is "
                f"room for {self.pool.size * BLOCK}: lower max_tokens or raise cache_bytes"
            )

    def add(self, job: Job) -> None:
        self.check(job)
        self.waiting.append(job)
        self._prompts[job.prompt_hash] += 1

    def remove(self, job: Job) -> None:
        """Take back all that a finished or cancelled job holds."""
        (self.running if job.blocks else self.waiting).remove(job)
        self._release(job)
        self.free_slots += reversed(job.slots)
        job.slots = []
        self._prompts[job.prompt_hash] -= 1
        if not self._prompts[job.prompt_hash]:
            del self._prompts[job.prompt_hash]

    def plan(self, only_started: bool = False) -> Plan:
        plan, index = Plan(), 0
        while index < len(self.running):
            if self._make_writable(self.running[index], plan):
                index += 1
            else:
                self._preempt(self.running[-1])
                plan.preemptions += 1
        while (
            self.waiting
            and (self.waiting[0].started or not only_started)
            and self._admit(self.waiting[0], plan)
        ):
            self.running.append(self.waiting.popleft())
        self.look_ahead(self.lookahead)
        return plan

    def look_ahead(self, tokens: int) -> bool:
        """Give room for further tokens and their trees. Returns whether there was enough."""
        for job in self.running:
            if job.kind is Kind.SAMPLE:
                wanted = blocks_for(len(job.tokens) + tokens)
                self._grow(job, 0, min(wanted, len(job.blocks[0]) + self.pool.available))
        return self.pool.available > 0

    def advance(self, job: Job, seen: int, new_tokens: Sequence[int] = ()) -> None:
        """Record a step. The blocks that it has filled enter the prefix cache."""
        before, job.seen = job.seen, seen
        job.tokens += new_tokens
        if seen // BLOCK > before // BLOCK and self._shares_prefixes(job):
            extend_digests(job.digests, job.tokens)
            for index in range(before // BLOCK, min(seen // BLOCK, len(job.digests))):
                self.pool.publish(job.digests[index], job.blocks[0][index])

    def fork(self, job: Job, parents: Sequence[int]) -> None:
        """Let each beam share the blocks of its parent. A parent of -1 leaves it none."""
        inherited = [list(job.blocks[parent]) if parent >= 0 else [] for parent in parents]
        for blocks in inherited:
            self.pool.share(blocks)
        self._release(job)
        job.blocks = inherited
        for slot, blocks in zip(job.slots, inherited, strict=True):
            self.tables[slot, : len(blocks)] = blocks

    def _shares_prefixes(self, job: Job) -> bool:
        return self.prefix_caching and job.kind is Kind.SAMPLE

    def _grow(self, job: Job, lane: int, count: int) -> None:
        blocks = job.blocks[lane]
        while len(blocks) < min(count, self.tables.shape[1]):
            blocks.append(self.pool.allocate())
            self.tables[job.slots[lane], len(blocks) - 1] = blocks[-1]

    def _make_writable(self, job: Job, plan: Plan) -> bool:
        """Give each live lane a block of its own for its next token, copying a shared tail."""
        needed = blocks_for(len(job.tokens))
        for lane, blocks in enumerate(job.blocks):
            if not blocks or (
                len(blocks) >= needed and not self.pool.is_shared(blocks[needed - 1])
            ):
                continue
            if not (self.pool.available or self._reclaim_lookahead()):
                return False
            tail = blocks[needed - 1 :]
            del blocks[needed - 1 :]
            self._grow(job, lane, needed)
            plan.copies += [(block, blocks[-1]) for block in tail]
            self.pool.release(tail)
        return True

    def _reclaim_lookahead(self) -> bool:
        for job in reversed(self.running):
            blocks = job.blocks[0]
            if job.kind is Kind.SAMPLE and len(blocks) > blocks_for(len(job.tokens)):
                self.pool.release([blocks.pop()])
                self.tables[job.slots[0], len(blocks)] = -1
                return True
        return False

    def _release(self, job: Job) -> None:
        for blocks in job.blocks:
            self.pool.release(blocks)
        self.tables[job.slots] = -1
        job.blocks = []

    def _preempt(self, job: Job) -> None:
        """It keeps its slots, and with them its decode state. A beam search starts over."""
        self.running.remove(job)
        self._release(job)
        self.waiting.appendleft(job)
        if job.kind is Kind.BEAMS:
            del job.tokens[job.prompt_length :]

    def _admit(self, job: Job, plan: Plan) -> bool:
        reading = [other for other in self.running if other.unread > 1]
        if sum(other.unread for other in reading) >= self.token_budget:
            return False
        if not job.slots and len(self.free_slots) < job.width:
            return False
        cached: list[int] = []
        if self._shares_prefixes(job):
            extend_digests(job.digests, job.tokens)
            cached = self.pool.cached_prefix(job.digests)
            missing = slice(len(cached), len(cached) + 1)
            if job.digests[missing] and any(
                other.digests[missing] == job.digests[missing] for other in reading
            ):
                return False  # a sibling is about to compute it
        # With a spare block per lane, so that it is not preempted at once.
        needed = blocks_for(len(job.tokens)) - len(cached) + (job.width if self.running else 0)
        if needed > self.pool.available - self.pool.count_idle(cached):
            return False

        if not job.slots or job.kind is not Kind.SAMPLE:
            plan.entering.append(job)
        job.slots = job.slots or [self.free_slots.pop() for _ in range(job.width)]
        self.pool.share(cached)
        self.tables[job.slots[0], : len(cached)] = cached
        job.blocks, job.seen = [cached, *([] for _ in job.slots[1:])], len(cached) * BLOCK
        self._grow(job, 0, blocks_for(len(job.tokens)))
        plan.placed.append(job)
        return True
