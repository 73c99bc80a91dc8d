"""llama.cpp, one request at a time: plain, or verifying a chain from n-grams or a draft model.

No one setting is its best at everything. Flash attention over a mapped file prefills fastest;
`for_decode` turns flash attention off and puts the weights on huge pages, which decodes faster
after a long prompt. The race runs both, and takes the better for each metric.
"""

import functools
from pathlib import Path

import numpy as np

from benchmarks.llama_session import Session, version
from benchmarks.timing import Emit, System, Workload

CONFIDENT = 0.3  # a draft model stops after a token that is less likely than this
LONGEST_CHAIN = 12

session = functools.cache(Session)  # chain lengths share the weights; each request starts afresh


def ngram_chain(text: list[int], length: int) -> list[int]:
    """What followed the latest earlier copy of the last three tokens, or else of the last two."""
    string = "".join(map(chr, text))
    for size in 3, 2:
        if (start := string.rfind(string[-size:], 0, -1)) >= 0:
            return text[start + size :][:length]
    return []


def model_chain(drafter: Session, text: list[int], length: int) -> list[int]:
    chain: list[int] = []
    while len(chain) < length:
        drafter.read(text + chain, len(text + chain) - 1)
        logits = drafter.logits()
        chain.append(int(logits.argmax()))
        if 1 / np.exp(logits - logits[chain[-1]]).sum() < CONFIDENT:
            break
    return chain


def load(
    workload: Workload,
    file: Path,
    for_decode: bool,
    length: int = 0,
    draft_file: Path | None = None,
) -> System:
    options = {"flash": not for_decode, "mapped": not for_decode}
    target = session(file, workload.max_len + LONGEST_CHAIN, **options)
    drafter = draft_file and session(draft_file, workload.max_len + LONGEST_CHAIN, **options)

    def generate(prompt: list[int], emit: Emit) -> None:
        text, chain, valid, end = list(prompt), list[int](), 0, len(prompt) + workload.max_tokens
        if drafter:
            drafter.read(text, 0)
        for step in range(1, workload.max_tokens + 1):
            target.read(text + chain, valid, len(chain) + 1)
            before = len(text)
            for row, drafted in enumerate([*chain, None], -len(chain) - 1):
                text.append(int(target.logits(row).argmax()))
                done = text[-1] in workload.end_ids or len(text) == end
                if done or text[-1] != drafted:
                    break
            emit(text[before:], step)
            if done:
                break
            valid = len(text) - 1
            if length:
                chain = model_chain(drafter, text, length) if drafter else ngram_chain(text, length)

    return System(generate, version())
