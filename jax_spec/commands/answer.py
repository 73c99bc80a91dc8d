"""`jax-spec generate` for one prompt."""

import itertools
import re
import sys
import time

from jax_spec.commands.common import Job, stderr

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _show(text: str) -> None:
    """A terminal gets control characters spelled out, so that text cannot drive it."""
    if sys.stdout.isatty():
        text = _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)
    print(text, end="", flush=True)


def run(job: Job, text: str) -> None:
    engine = job.load()
    prompt, params = engine.encode(job.prompt(engine, text)), job.params(engine)
    if params.n > 1 or params.num_beams > 1:
        with stderr.status("Compiling and generating"):
            start, completions = time.perf_counter(), engine.generate([prompt], params)
        _show("\n---\n".join(completion.text for completion in completions) + "\n")
        tokens = sum(len(out.token_ids) for out in completions)
        steps = sum(out.steps for out in completions)
        rate = f"{tokens / (time.perf_counter() - start):.1f} tokens/s with compilation"
    else:
        pieces = engine.stream(prompt, params)
        with stderr.status("Compiling and reading the prompt"):
            first = next(pieces)
        start, tokens = time.perf_counter(), 0
        for piece in itertools.chain([first], pieces):
            _show(piece.text)
            tokens, steps = tokens + len(piece.token_ids), piece.steps
        _show("\n")
        rate = f"{(tokens - len(first.token_ids)) / (time.perf_counter() - start):.1f} tokens/s"
    stderr.print(f"{tokens} tokens, {rate}, {tokens / steps:.2f} tokens per step", style="dim")
