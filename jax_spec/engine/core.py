"""One turn of the Engine: carry out the scheduler's plan on the device, and record what came of it."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from jax_spec import decode
from jax_spec.decode import Status
from jax_spec.engine.request import Request, Sample
from jax_spec.engine.runner import Runner
from jax_spec.engine.scheduler import Job, Kind, Plan, Scheduler


@dataclass
class Stats:
    """Totals since the Engine was built."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of those, found in the prefix cache
    preemptions: int = 0
    drafted: np.ndarray | int = 0  # [source, depth], as in `speculate.Info`
    accepted: np.ndarray | int = 0


class Core:
    def __init__(self, scheduler: Scheduler, runner: Runner, end_ids: Collection[int]) -> None:
        self.scheduler, self.runner, self.end_ids = scheduler, runner, end_ids
        self.stats = Stats()
        self._abandoned: list[int] = []  # slots whose drafter state the device has yet to drop

    @property
    def jobs(self) -> list[Job]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def drop(self, job: Job) -> None:
        self._abandoned += job.slots
        job.owner.request.jobs.remove(job)
        self.scheduler.remove(job)

    def cancel(self, request: Request, error: str | None = None) -> None:
        for job in list(request.jobs):
            self.drop(job)
        request.end("error" if error else "cancelled", error)

    def step(self, steps: int, only_started: bool = False) -> list[Request]:
        """Returns the requests that have ended."""
        try:
            plan = self.scheduler.plan(only_started)
            self.stats.preemptions = self.scheduler.preemptions
            self._prepare(plan)
            if plan.jobs:
                run = {Kind.SAMPLE: self._sample, Kind.BEAMS: self._search, Kind.SCORE: self._score}
                run[plan.jobs[0].kind](plan.jobs, steps)
        except (
            BaseException
        ) as error:  # Ctrl-C too: the donated state may be gone, or half recorded
            self.abort(f"the Engine was interrupted by {error!r}")
            raise
        ended = [job for job in plan.jobs if job.owner.completion.finish_reason]
        for job in ended:
            self.drop(job)
        return [
            request for request in dict.fromkeys(job.owner.request for job in ended) if request.done
        ]

    def abort(self, error: str) -> None:
        """Fail every request and start afresh."""
        for job in self.jobs:
            job.owner.request.end("error", error)
            job.owner.request.jobs.clear()
        self.scheduler.clear()
        self.runner.release()

    def _prepare(self, plan: Plan) -> None:
        for job in plan.entering:
            sample: Sample = job.owner
            params = replace(sample.request.params, stop=())
            requests = decode.prepare(
                self.runner.shape.limits,
                [job.tokens],
                params,
                end_ids=self.end_ids,
                samples=[sample.index],
            )
            self.runner.enter(job.slots, requests, job.kind is Kind.BEAMS)
            self.stats.prompt_tokens += len(job.tokens)
            self.stats.cached_tokens += job.seen
        seen = dict.fromkeys(self._abandoned, 0) | {
            slot: job.seen for job in plan.placed for slot in job.slots
        }
        self._abandoned.clear()
        if seen:
            self.runner.rewind(list(seen), list(seen.values()))
        if plan.copies:
            self.runner.copy_blocks(plan.copies)

    def _sample(self, jobs: list[Job], steps: int) -> None:
        unread = sum(job.unread for job in jobs)
        # While a prompt is being read, each pass may let another request in.
        report = self.runner.sample(
            [job.slots[0] for job in jobs],
            self.scheduler.tables,
            unread,
            steps if unread == len(jobs) else 1,
        )
        self.stats.drafted += report.drafted.astype(np.int64)
        self.stats.accepted += report.accepted.astype(np.int64)
        emitted = report.emitted
        counts, statuses = emitted.count.T.tolist(), emitted.status.T.tolist()
        for row, job in enumerate(jobs):
            sample: Sample = job.owner
            new_tokens: list[int] = []
            for step, (count, status) in enumerate(zip(counts[row], statuses[row], strict=True)):
                if status == Status.IDLE or sample.completion.finish_reason:
                    continue
                new = step, row, slice(count)
                top = (
                    _top(emitted.top_tokens[new], emitted.top_log_probs[new])
                    if sample.request.params.logprobs
                    else ()
                )
                tokens = emitted.tokens[new].tolist()
                sample.extend(tokens, emitted.log_probs[new].tolist(), Status(status), top)
                new_tokens += tokens
            self.scheduler.advance(job, int(report.seen[row]), new_tokens)

    def _search(self, jobs: list[Job], steps: int) -> None:
        unread = sum(job.unread + job.width for job in jobs)
        moves, seen = self.runner.search([job.slots for job in jobs], self.scheduler.tables, unread)
        for row, job in enumerate(jobs):
            status, request = Status(moves.status[row]), job.owner.request
            self.scheduler.advance(
                job, int(seen[row]), [] if status is Status.IDLE else [int(moves.tokens[row, 0])]
            )
            if status is Status.RUNNING:
                self.scheduler.fork(job, moves.parents[row, : job.width].tolist())
            elif status.error:
                request.end("error", status.error)
            elif status is not Status.IDLE:
                request.take_hypotheses(
                    self.runner.hypotheses(job.slots), len(job.tokens) - job.prompt_length
                )

    def _score(self, jobs: list[Job], steps: int) -> None:
        log_probs, counts = self.runner.score(
            [job.slots[0] for job in jobs], self.scheduler.tables, sum(job.unread for job in jobs)
        )
        for job, part in zip(jobs, np.split(log_probs, np.cumsum(counts)), strict=False):
            sample: Sample = job.owner
            sample.completion.logprobs[job.seen :] = part.tolist()
            self.scheduler.advance(job, job.seen + len(part))
            if np.isnan(part).any():
                sample.close("error", Status.NOT_A_NUMBER.error)
            elif job.unread == 1:
                sample.close("length")


def _top(tokens: np.ndarray, log_probs: np.ndarray) -> list[dict[int, float]]:
    rows = zip(tokens.tolist(), log_probs.tolist(), strict=True)
    return [{token: value for token, value in zip(*row, strict=True) if token >= 0} for row in rows]
