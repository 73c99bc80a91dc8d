"""Choosing prompts from a file, and turning them into the token ids that every system gets."""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from transformers import AutoTokenizer, GenerationConfig

from benchmarks.timing import Workload

# Spec-Bench counts these eight categories as one of its six groups.
MT_BENCH = {
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
}

WARM_UP = (
    "A lighthouse keeper on a northern island finds that the supply boat is three weeks late, "
    "the radio is silent and the lamp oil is running low. Tell her story at length, day by day."
)


def select(file: Path, per_category: int, skip: int) -> list[str]:
    """Take `per_category` prompts from each group, after its first `skip`.

    A line holds `turns` (Spec-Bench's form; the first is used) or `prompt`. Lines without a
    `category` form one group.
    """
    groups = defaultdict(list)
    for line in filter(bytes.strip, file.read_bytes().splitlines()):
        record = json.loads(line)
        category = record.get("category")
        text = record["turns"][0] if "turns" in record else record["prompt"]
        groups["mt_bench" if category in MT_BENCH else category].append(text)
    chosen = [text for texts in groups.values() for text in texts[skip : skip + per_category]]
    if not chosen:
        raise ValueError(f"{file} has no prompts left after skipping {skip} per category")
    return list(dict.fromkeys(chosen))  # A repeated prompt would time a cache.


def workload(folder: Path, file: Path, per_category: int, skip: int, max_tokens: int) -> Workload:
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def encode(text: str) -> list[int]:
        chat = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    end = GenerationConfig.from_pretrained(folder).eos_token_id
    return Workload(
        folder,
        warm_up=encode(WARM_UP),
        prompts=[encode(text) for text in select(file, per_category, skip)],
        end_ids=[end] if isinstance(end, int) else end,
        max_tokens=max_tokens,
    )


def short_workload(folder: Path, file: Path, count: int, max_tokens: int) -> Workload:
    """`count` prompts of up to 128 tokens, evenly spread over the file."""
    whole = workload(folder, file, 10**9, 0, max_tokens)
    short = [prompt for prompt in whole.prompts if len(prompt) <= 128]
    count = min(count, len(short))
    return replace(whole, prompts=[short[i * len(short) // count] for i in range(count)])
