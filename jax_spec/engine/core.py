"""One turn of the Engine: carry out the schedulers' plans, and record the outcome."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Array

from jax_spec import decode, kernels
from jax_spec.decode import Status
from jax_spec.engine import programs
from jax_spec.engine.devices import Results
from jax_spec.engine.rebalance import Rebalancer
from jax_spec.engine.request import Request, Sample
from jax_spec.engine.runner import Runner
from jax_spec.engine.scheduler import Job, Kind, Plan, Scheduler
from jax_spec.kernels.noise import stream_key


@dataclass
class Stats:
    """Totals since the Engine was built."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of those, found in the prefix cache
    preemptions: int = 0
    drafted: Any = 0  # [source, depth], as in `speculate.Info`
    accepted: Any = 0
    expert_counts: Any = 0  # [layer, expert]: the rows that chose each


@dataclass(frozen=True)
class Flight:
    """Work that the devices have been given."""

    kind: Kind
    batches: list[list[Job]]
    results: Results


class Core:
    """One scheduler per data replica. All replicas run the same program in each step."""

    def __init__(
        self,
        schedulers: list[Scheduler],
        runner: Runner,
        end_ids: Collection[int],
        rebalancer: Rebalancer | None,
    ) -> None:
        self.schedulers = schedulers
        self.runner = runner
        self.end_ids = end_ids
        self.rebalancer = rebalancer
        self.stats = Stats()
        self.ended: list[Request] = []  # of those that ask to be reported
        self._cancels: list[Request] | None = None
        self._ahead: Flight | None = None
        self._turns = itertools.count()
        # Slots whose drafter state the device has yet to drop.
        self._abandoned: list[list[int]] = [[] for _ in schedulers]

    @property
    def jobs(self) -> list[Job]:
        return [job for each in self.schedulers for job in (*each.running, *each.waiting)]

    @property
    def busy(self) -> bool:
        return any(map(len, self.schedulers))

    def add(self, request: Request) -> None:
        """Siblings share a replica, and with it their prompt's cache and their drafts."""
        loads = [(not each.is_serving(request.jobs[0]), len(each)) for each in self.schedulers]
        request.replica = loads.index(min(loads))
        for job in request.jobs:
            self.schedulers[request.replica].add(job)

    def cancel(self, request: Request) -> None:
        if self._cancels is not None:  # the garbage collector closed a stream in mid-step
            self._cancels.append(request)
            return
        for job in list(request.jobs):
            self._drop(job)
        request.end("cancelled")

    def abort(self, error: str) -> None:
        """Fail every request and start afresh."""
        for request in dict.fromkeys(job.owner.request for job in self.jobs):
            request.end("error", error)
            request.jobs.clear()
            if request.reported:
                self.ended.append(request)
        for scheduler in self.schedulers:
            scheduler.clear()
        self._ahead = None
        self.runner.release()

    def step(self, steps: int, only_started: bool = False) -> None:
        """Up to `steps` passes."""
        cancels = self._cancels = []
        try:
            flight, self._ahead = self._ahead, None
            if flight is None:
                self._prepare([scheduler.plan(only_started) for scheduler in self.schedulers])
                flight = self._launch(steps)
            if self._may_run_ahead(flight):
                self._ahead = self._launch(steps)
            self._record(flight)
            running = [job for scheduler in self.schedulers for job in scheduler.running]
            ended = [job for job in running if job.owner.completion.finish_reason]
            for job in ended:
                self._drop(job)
        except BaseException as error:
            # Ctrl-C too: the donated state may be gone, or half recorded.
            self.abort(f"the Engine was interrupted by {error!r}")
            raise
        finally:
            self._cancels = None
        requests = dict.fromkeys(job.owner.request for job in ended)
        self.ended += [request for request in requests if request.reported and request.done]
        for request in cancels:
            self.cancel(request)

    def _drop(self, job: Job) -> None:
        request: Request = job.owner.request
        self._abandoned[request.replica] += job.slots
        request.jobs.remove(job)
        self.schedulers[request.replica].remove(job)

    def _prepare(self, plans: list[Plan]) -> None:
        seen = [dict.fromkeys(slots, 0) for slots in self._abandoned]
        self._abandoned = [[] for _ in plans]
        for replica, plan in enumerate(plans):
            for request, jobs in itertools.groupby(plan.entering, lambda job: job.owner.request):
                self._enter(request, list(jobs))
            seen[replica] |= {slot: job.seen for job in plan.placed for slot in job.slots}
            self.stats.preemptions += plan.preemptions
        if any(seen):
            self.runner.rewind(seen)
        if any(plan.copies for plan in plans):
            self.runner.copy_blocks([plan.copies for plan in plans])

    def _enter(self, request: Request, jobs: list[Job]) -> None:
        first, params = jobs[0], replace(request.params, stop=())
        arrays = decode.prepare(
            self.runner.shape.limits, [first.tokens], params, end_ids=self.end_ids
        )
        if first.kind is Kind.BEAMS:
            self.runner.start_search(request.replica, first.slots, arrays)
        else:
            keys = {
                job.slots[0]: stream_key(int(params.seed or 0), job.owner.index) for job in jobs
            }
            self.runner.enter(request.replica, keys, arrays)
        if not first.started:
            for sibling in request.jobs:
                sibling.started = True
        self.stats.prompt_tokens += len(first.tokens) * len(jobs)
        self.stats.cached_tokens += sum(job.seen for job in jobs)

    def _launch(self, steps: int) -> Flight:
        """Start the device on the jobs of one kind. The kinds take turns."""
        kinds = [
            kind
            for kind in Kind
            if any(job.kind is kind for each in self.schedulers for job in each.running)
        ]
        if not kinds:
            return Flight(Kind.SAMPLE, [], list)
        kind = kinds[next(self._turns) % len(kinds)]
        tables = [each.tables for each in self.schedulers]
        batches = [[job for job in each.running if job.kind is kind] for each in self.schedulers]
        slots = [[job.slots[0] for job in jobs] for jobs in batches]
        unread = max(sum(job.unread + job.width - 1 for job in jobs) for jobs in batches)
        if kind is Kind.BEAMS:
            groups = [[job.slots for job in jobs] for jobs in batches]
            return Flight(kind, batches, self.runner.search(groups, tables, unread))
        if kind is Kind.SCORE:
            return Flight(kind, batches, self.runner.score(slots, tables, unread))
        # A pass that reads a prompt gives a first token, and may let another request in.
        reading = any(job.unread > 1 for jobs in batches for job in jobs)
        full = all(len(each.running) >= 8 and not each.free_slots for each in self.schedulers)
        steps = 1 if reading and not (full and kernels.on_cpu_path()) else steps
        return Flight(kind, batches, self.runner.sample(slots, tables, unread, steps))

    def _may_run_ahead(self, flight: Flight) -> bool:
        """An accelerator starts its next steps before the host has looked at the last ones.

        That needs no news from them: ended requests idle, and one without blocks waits.
        """
        return (
            not kernels.on_cpu_path()
            and flight.kind is Kind.SAMPLE
            and all(
                each.is_steady and each.look_ahead(2 * each.lookahead) for each in self.schedulers
            )
        )

    def _record(self, flight: Flight) -> None:
        record = {Kind.SAMPLE: self._sampled, Kind.BEAMS: self._searched, Kind.SCORE: self._scored}
        reports, weights = flight.results(), self.runner.weights
        for scheduler, jobs, report in zip(self.schedulers, flight.batches, reports, strict=False):
            record[flight.kind](scheduler, jobs, report)  # type: ignore[operator]
        if reports and reports[0].expert_counts is not None:
            counts = np.sum([report.expert_counts for report in reports], 0)
            self.stats.expert_counts = self.stats.expert_counts + counts
            if self.rebalancer:
                self.runner.weights = replace(
                    weights, model=self.rebalancer.step(weights.model, counts)
                )

    def _sampled(self, scheduler: Scheduler, jobs: list[Job], report: programs.Report) -> None:
        if report.failed:
            raise RuntimeError("a step ran out of atoms or of workspace slots")
        self.stats.drafted = self.stats.drafted + report.drafted.astype(np.int64)
        self.stats.accepted = self.stats.accepted + report.accepted.astype(np.int64)
        emitted, seen = report.emitted, report.seen.tolist()
        # As lists, at once: slicing arrays for each step of each job would dwarf the rest.
        most = emitted.count.max()
        fields = (
            emitted.count,
            emitted.status,
            emitted.tokens[..., :most],
            emitted.log_probs[..., :most],
        )
        by_job = zip(*(field.swapaxes(0, 1).tolist() for field in fields), strict=True)
        for row, (job, steps) in enumerate(zip(jobs, by_job, strict=False)):
            if not job.slots:  # it has ended since the launch
                continue
            sample: Sample = job.owner
            new_tokens: list[int] = []
            for step, (count, status, tokens, log_probs) in enumerate(zip(*steps, strict=True)):
                if not status or sample.completion.finish_reason:
                    continue
                new, wants_top = (step, row, slice(count)), sample.request.params.logprobs
                top = _top(emitted.top_tokens[new], emitted.top_log_probs[new]) if wants_top else ()
                sample.extend(tokens[:count], log_probs[:count], Status(status), top)
                new_tokens += tokens[:count]
            scheduler.advance(job, seen[row], new_tokens)

    def _searched(
        self, scheduler: Scheduler, jobs: list[Job], report: programs.SearchReport
    ) -> None:
        moves = report.moves
        for row, job in enumerate(jobs):
            status, request = Status(int(moves.status[row])), job.owner.request
            scheduler.advance(
                job,
                int(report.seen[row]),
                [] if status is Status.IDLE else [int(moves.tokens[row, 0])],
            )
            if status is Status.RUNNING:
                scheduler.fork(job, moves.parents[row, : job.width].tolist())
            elif status.error:
                request.end("error", status.error)
            elif status is not Status.IDLE:
                found = self.runner.hypotheses(request.replica, job.slots)
                request.take_hypotheses(found, len(job.tokens) - job.prompt_length)

    def _scored(self, scheduler: Scheduler, jobs: list[Job], report: programs.ScoreReport) -> None:
        for job, part in zip(
            jobs, np.split(report.log_probs, np.cumsum(report.counts)), strict=False
        ):
            sample: Sample = job.owner
            sample.completion.logprobs[job.seen :] = part.tolist()
            scheduler.advance(job, job.seen + len(part))
            if np.isnan(part).any():
                sample.close("error", Status.NOT_A_NUMBER.error)
            elif job.unread == 1:
                sample.close("length")


def _top(tokens: Array, log_probs: Array) -> list[dict[int, float]]:
    rows = zip(tokens.tolist(), log_probs.tolist(), strict=True)
    return [{token: value for token, value in zip(*row, strict=True) if token >= 0} for row in rows]
