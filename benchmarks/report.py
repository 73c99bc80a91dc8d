"""The race's outcome: each system's rates, then jax_spec against its peers and the machine."""

import json
import platform
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from rich import box
from rich.console import Group
from rich.table import Column, Table

from benchmarks import machine
from benchmarks.checkpoint import Checkpoint
from benchmarks.timing import Result, Workload


@dataclass(frozen=True)
class Report:
    model: str
    checkpoint: Checkpoint
    workload: Workload
    results: dict[str, Result]
    limits: machine.Limits | None  # Probed only when jax_spec races.

    def setting(self) -> Iterator[tuple[str, str]]:
        prompts, max_tokens = self.workload.prompts, self.workload.max_tokens
        yield "model", f"{self.model}, {self.checkpoint.file_bytes / 1e9:.2f} GB"
        yield "prompts", f"{len(prompts)}, with {sum(map(len, prompts))} tokens in all"
        yield "output", f"greedy, one request at a time, up to {max_tokens} tokens each"
        yield "cpu", f"{machine.cpu_name()}, {machine.threads()} threads"
        if limits := self.limits:
            yield "limits", f"{limits.bandwidth / 1e9:.1f} GB/s, {limits.flops / 1e9:.0f} GFLOP/s"
        versions = dict.fromkeys(result.version for result in self.results.values())
        yield "versions", "\n".join([f"Python {platform.python_version()}", *versions])

    def limit_rates(self) -> tuple[float, float]:
        """The decode rate that memory allows, and the prefill rate that arithmetic allows."""
        assert self.limits
        return (
            self.limits.bandwidth / self.checkpoint.decode_bytes_per_token,
            self.limits.flops / self.checkpoint.prefill_flops_per_token,
        )

    def comparisons(self) -> Iterator[tuple[str, float | bool]]:
        """Those that the systems which ran allow. llama.cpp counts at its best for each metric."""
        results, plain = self.results, self.results.get("plain")
        if not plain:
            return
        decode_limit, prefill_limit = self.limit_rates()
        yield "plain decode / memory limit", plain.decode_rate / decode_limit
        yield "plain prefill / arithmetic limit", plain.prefill_rate / prefill_limit
        if "transformers" in results:
            yield (
                "plain decode / transformers",
                plain.decode_rate / results["transformers"].decode_rate,
            )
        ours = {name: results[name] for name in ("lookup", "draft") if name in results}
        for name, result in ours.items():
            pairs = zip(plain.requests, result.requests, strict=True)
            yield f"{name} decode / plain", result.decode_rate / plain.decode_rate
            yield f"{name} prefill / plain", result.prefill_rate / plain.prefill_rate
            yield f"{name} tokens equal plain's", all(a.token_ids == b.token_ids for a, b in pairs)
        if {"lookup-64", "recycling-64"} <= results.keys():
            lookup, recycling = results["lookup-64"], results["recycling-64"]
            yield (
                "lookup / Token Recycling, tokens per step",
                lookup.tokens_per_step / recycling.tokens_per_step,
            )
        peers = [result for name, result in results.items() if name.startswith("llama.cpp")]
        if plain_rates := [peer.decode_rate for peer in peers if peer.tokens_per_step == 1]:
            best = max(result.decode_rate for result in (plain, *ours.values()))
            yield "plain decode / best plain llama.cpp", plain.decode_rate / max(plain_rates)
            yield "best decode / best llama.cpp", best / max(peer.decode_rate for peer in peers)
            yield (
                "plain prefill / best llama.cpp",
                plain.prefill_rate / max(peer.prefill_rate for peer in peers),
            )
        peak = max(results[name].peak_bytes for name in ("plain", "lookup") if name in results)
        yield "peak memory / budget", peak / self.memory_budget()

    def memory_budget(self) -> float:
        ours = [self.results[name] for name in ("plain", "lookup") if name in self.results]
        longest = max(r.prompt_tokens + len(r.token_ids) for run in ours for r in run.requests)
        return self.checkpoint.memory_budget(longest)

    def __rich__(self) -> Group:
        setting = Table.grid(Column(style="dim"), padding=(0, 2))
        for row in self.setting():
            setting.add_row(*row)

        headers = ["decode\ntokens/s", "prefill\ntokens/s", "tokens\nper step", "peak\nGB"]
        rates = Table("system", *(Column(h, justify="right") for h in headers), box=box.SIMPLE)
        for name, result in self.results.items():
            rates.add_row(
                name,
                f"{result.decode_rate:.2f}",
                f"{result.prefill_rate:.1f}",
                f"{result.tokens_per_step:.2f}",
                f"{result.peak_bytes / 1e9:.2f}",
            )
        if self.limits:
            decode, prefill = self.limit_rates()
            budget = f"{self.memory_budget() / 1e9:.2f}"
            rates.add_row("limit", f"{decode:.2f}", f"{prefill:.1f}", "", budget, style="dim")

        ratios = Table.grid(Column(), Column(justify="right"), padding=(0, 2))
        for label, value in self.comparisons():
            ratios.add_row(label, str(value) if isinstance(value, bool) else f"{value:.2f}")
        return Group(setting, rates, ratios)

    def to_json(self) -> str:
        systems = {
            name: {
                "decode_rate": result.decode_rate,
                "prefill_rate": result.prefill_rate,
                "tokens_per_step": result.tokens_per_step,
                **asdict(result),
            }
            for name, result in self.results.items()
        }
        return json.dumps(
            {
                "setting": dict(self.setting()),
                "limits": self.limits and asdict(self.limits),
                "comparisons": dict(self.comparisons()),
                "systems": systems,
            }
        )
