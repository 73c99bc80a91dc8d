"""Each system's batched generation. Each runs in a process of its own, and imports only itself."""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

from benchmarks import machine
from benchmarks.timing import Workload

Outcome = tuple[int, float, float | None]  # tokens, seconds, and the host's share of them
SLOTS = 64


def _timed(generate: Callable[[list[list[int]]], int], workload: Workload) -> Outcome:
    start = perf_counter()
    return generate(workload.prompts), perf_counter() - start, None


def with_jax_spec(workload: Workload, samples: int, draft: str | None) -> Outcome:
    import jax

    from jax_spec import Engine, SamplingParams
    from jax_spec.engine.devices import OneDevice

    engine = Engine.from_pretrained(workload.folder, draft=draft)
    params = SamplingParams(n=samples, max_tokens=workload.max_tokens)
    for n in 1, 2, 16:  # one for each compiled shape
        engine.generate([workload.warm_up[:9]], SamplingParams(n=n, max_tokens=4))
    waits, run = [], OneDevice.run

    def run_and_wait(*args: Any, **statics: Any) -> Any:
        state, results = run(*args, **statics)
        start = perf_counter()
        jax.block_until_ready(state)
        waits.append(perf_counter() - start)
        return state, results

    with patch.object(OneDevice, "run", run_and_wait):
        tokens, seconds, _ = _timed(
            lambda prompts: sum(len(out.token_ids) for out in engine.generate(prompts, params)),
            workload,
        )
    return tokens, seconds, 1 - sum(waits) / seconds


def with_llama_cpp(
    workload: Workload, samples: int, settings: dict[str, bool], file: Path
) -> Outcome:
    """Continuous batching, with each prompt read once and its cache copied to its samples."""
    import llama_cpp as llama

    from benchmarks.llama_session import Session

    session = Session(file, workload.max_len, sequences=SLOTS, **settings)
    sampler = llama.llama_sampler_init_dist(0)

    def generate(prompts: list[list[int]]) -> int:
        waiting, running, total = prompts[::-1], dict[int, tuple[int, int, int]](), 0

        def emit(slot: int, position: int, end: int, row: int) -> None:
            nonlocal total
            token, total = llama.llama_sampler_sample(sampler, session.context, row), total + 1
            running[slot] = position, token, end
            if token in workload.end_ids or position + 1 == end:
                del running[slot]
                llama.llama_memory_seq_rm(session.memory, slot, -1, -1)

        while waiting or running:
            while waiting and len(running) + samples <= SLOTS:
                prompt, slots = waiting.pop(), sorted(set(range(SLOTS)) - set(running))[:samples]
                session.read(prompt, 0, sequence=slots[0])
                for slot in slots[1:]:
                    llama.llama_memory_seq_cp(session.memory, slots[0], slot, -1, -1)
                for slot in reversed(slots):
                    emit(slot, len(prompt), len(prompt) + workload.max_tokens, -1)
            if rows := sorted(running.items()):
                session.decode(
                    [(slot, position, token) for slot, (position, token, _) in rows], len(rows)
                )
                for row, (slot, (position, _, end)) in enumerate(rows):
                    emit(slot, position + 1, end, row)
        return total

    session.read(workload.warm_up, 0)
    return _timed(generate, workload)


def with_transformers(workload: Workload, samples: int, batch: int | None) -> Outcome:
    """`generate` on batches of like length, or with no size given, `generate_batch`."""
    import torch
    import transformers

    torch.set_num_threads(machine.threads())
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(workload.folder, dtype=torch.bfloat16)
    ends = {"eos_token_id": workload.end_ids, "pad_token_id": workload.end_ids[0]}
    config = transformers.GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=workload.max_tokens, **ends
    )

    def static(prompts: list[list[int]]) -> int:
        rows, total = sorted(prompts * samples, key=len), 0
        for start in range(0, len(rows), batch):
            group = rows[start : start + batch]
            ids = torch.tensor([[-1] * (len(group[-1]) - len(row)) + row for row in group])
            output = model.generate(
                ids.clamp(min=0), attention_mask=ids >= 0, generation_config=config
            )
            ended = torch.isin(output[:, ids.shape[1] :], torch.tensor(workload.end_ids))
            total += int((ended.cumsum(1) - ended.int() == 0).sum())
        return total

    def continuous(prompts: list[list[int]]) -> int:
        sizes = transformers.ContinuousBatchingConfig(
            page_size=32, num_blocks=1024, max_batch_tokens=256
        )
        rows = [prompt for prompt in prompts for _ in range(samples)]
        results = model.generate_batch(
            rows, generation_config=config, continuous_batching_config=sizes, progress_bar=False
        )
        return sum(len(result.generated_tokens) for result in results.values())

    if batch:
        model.generate(torch.tensor([workload.warm_up]), max_new_tokens=2)
    return _timed(static if batch else continuous, workload)
