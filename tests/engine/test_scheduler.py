"""The scheduler and the block table, with a list of tokens standing in for the device's cache."""

import numpy as np
import pytest

from jax_spec.engine.blocks import BlockPool
from jax_spec.engine.scheduler import Job, Kind, Scheduler

BUDGET = 40


def make(blocks=16, slots=4, **options):
    return Scheduler(
        BlockPool(blocks, idle_allowance=blocks),
        slots,
        table_width=12,
        token_budget=BUDGET,
        lookahead=20,
        **options,
    )


class Device:
    """Stores in each cell the whole text that led to it, so that a wrongly shared block shows."""

    def __init__(self, scheduler, rng):
        self.scheduler, self.rng, self.cells, self.beams = scheduler, rng, {}, {}
        self.computed = self.preemptions = 0

    def cell(self, slot, position):
        block = self.scheduler.tables[slot, position // 16]
        assert block >= 0
        return block, position % 16

    def feed(self, slot, text, start, end):
        assert [self.cells[self.cell(slot, i)] for i in range(start)] == [
            tuple(text[: i + 1]) for i in range(start)
        ]
        for i in range(start, end):
            assert not self.scheduler.pool.is_shared(self.cell(slot, i)[0])
            self.cells[self.cell(slot, i)] = tuple(text[: i + 1])
        self.computed += end - start

    def step(self):
        plan = self.scheduler.plan()
        self.beams |= {job: [list(job.tokens)] for job in plan.entering}
        for source, target in plan.copies:
            self.cells |= {(target, i): self.cells.get((source, i)) for i in range(16)}
        self.preemptions += plan.preemptions
        for job in list(self.scheduler.running):
            end, texts = min(len(job.tokens), job.seen + BUDGET // 2), self.beams[job]
            for slot, text in zip(job.slots, texts, strict=False):
                self.feed(slot, text, job.seen, end)
            if end == len(job.tokens):
                parents = self.rng.integers(len(texts), size=job.width).tolist()
                self.beams[job] = [
                    [*texts[parent], int(self.rng.integers(2))] for parent in parents
                ]
                if job.kind is Kind.BEAMS:
                    self.scheduler.fork(job, parents)
            self.scheduler.advance(job, end, self.beams[job][0][len(job.tokens) :])
            if len(job.tokens) == job.max_length:
                self.scheduler.remove(job)

    def drain(self):
        for _ in range(5000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")


@pytest.mark.parametrize("seed", range(8))
def test_random_traffic_reads_only_its_own_text_and_leaks_nothing(seed):
    rng, scheduler = np.random.default_rng(seed), make(blocks=12, slots=6)
    device = Device(scheduler, rng)
    for _ in range(600):
        if rng.random() < 0.2:
            tokens = [0] * rng.integers(1, 60) + rng.integers(2, size=3).tolist()
            width = rng.choice([1, 1, 1, 3])
            scheduler.add(
                Job(
                    Kind.BEAMS if width > 1 else Kind.SAMPLE,
                    tokens,
                    len(tokens) + rng.integers(1, 60 // width),
                    width,
                )
            )
        if (jobs := [*scheduler.running, *scheduler.waiting]) and rng.random() < 0.03:
            scheduler.remove(jobs[rng.integers(len(jobs))])
        device.step()
    device.drain()
    assert device.preemptions
    assert (scheduler.pool.available, sorted(scheduler.free_slots)) == (12, list(range(6)))
    assert (scheduler.tables == -1).all()


@pytest.mark.parametrize(("prefix_caching", "computed"), [(True, 70 + 3 * 6), (False, 4 * 70)])
def test_siblings_wait_for_one_prefill(rng, prefix_caching, computed):
    device = Device(make(blocks=40, prefix_caching=prefix_caching), rng)
    for _ in range(4):
        device.scheduler.add(Job(Kind.SAMPLE, list(range(70)), 71))
    device.drain()
    assert device.computed == computed


def test_a_block_is_keyed_on_the_token_after_it_too(rng):
    device = Device(make(), rng)
    for following, cached in (7, 0), (8, 16), (7, 32):
        job = Job(Kind.SAMPLE, [*range(32), following, 0], 35)
        device.scheduler.add(job)
        before = device.computed
        device.drain()
        assert device.computed - before == 34 - cached


def test_idle_blocks_are_reused_before_new_memory_is_touched():
    pool, touched = BlockPool(1000, idle_allowance=5), set()
    for request in range(200):
        blocks = [pool.allocate() for _ in range(3)]
        for block in blocks:
            pool.publish(bytes([request, block]), block)
        pool.release(blocks)
        touched.update(blocks)
    assert len(touched) <= 5 + 3


def test_a_job_that_can_never_fit_is_refused_with_the_numbers():
    with pytest.raises(ValueError, match=r"272 tokens of cache.* 256"):
        make().add(Job(Kind.SAMPLE, [0], 260))
