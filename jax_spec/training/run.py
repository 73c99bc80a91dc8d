"""A whole training run, from prompts to a saved head, that resumes after an interruption."""

import functools
import hashlib
import shutil
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_spec.decode import SamplingParams
from jax_spec.engine import Engine
from jax_spec.training import examples, head, objective, texts
from jax_spec.training.examples import Examples

TEXTS_PER_SHARD = 512
SECONDS_PER_CHECKPOINT = 30


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How much text to generate, and how to train on it. The defaults suit a CPU."""

    texts: int = 3072  # the least number of prompts to answer
    max_tokens: int = 160
    temperature: float = 0.3
    draft_vocab_size: int = 32768
    updates: int = 1600
    batch: int = 4
    length: int = 384
    steps: int = 2  # how deep drafting is imitated
    learning_rate: float = 3e-3
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not (value >= 0 if name in ("seed", "temperature") else value > 0):
                raise ValueError(f"{name} must be positive, not {value}")


@dataclass(frozen=True)
class Progress:
    """How far a stage, "generating" or "training", has come."""

    stage: str
    done: int
    total: int
    loss: float | None = None
    acceptance: tuple[float, ...] = ()  # by drafting step, on the last batches


def _save_arrays(path: Path, arrays: Sequence[Any]) -> None:
    with (partial := path.with_suffix(".partial")).open("wb") as file:
        np.savez(file, *arrays)
    partial.replace(path)


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _claim(work: Path, output: Path, digest: str) -> None:
    """Make the work folder, or make sure that its examples are this very run's."""
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise ValueError(f"{output} already exists: choose another output")
    stamp = work / "run.sha256"
    work.mkdir(parents=True, exist_ok=True)
    if not any(work.iterdir()):
        stamp.write_text(digest)
    if not (stamp.exists() and stamp.read_text() == digest):
        raise ValueError(
            f"{work} belongs to another run: repeat that, delete it, or choose another output"
        )


def _shard(folder: Path, make: Callable[[], Examples]) -> Examples:
    """Made once, then mapped from disk, so that the examples need not fit in memory."""
    names = [field.name for field in fields(Examples)]
    if not folder.exists():
        made = make()
        (partial := folder.with_suffix(".partial")).mkdir(exist_ok=True)
        for name in names:
            np.save(partial / name, getattr(made, name))
        partial.rename(folder)
    shard = Examples(*(np.load(folder / f"{name}.npy", "r") for name in names))
    return replace(shard, hidden=shard.hidden.view(jnp.bfloat16))


def train(
    engine: Engine, prompts: Sequence[Any], output: Path, recipe: Recipe, target_name: str = ""
) -> Iterator[Progress]:
    """Train a head on the Engine's own answers, and save it in `output`. Yields as it goes."""
    target, work = engine.config, output.with_name(f"{output.name}.unfinished")
    size = min(recipe.draft_vocab_size, target.vocab_size)
    config, tokens = head.head_config(target, size), [engine.encode(prompt) for prompt in prompts]
    if not tokens:
        raise ValueError("training needs at least one prompt")
    weights = {name: zlib.crc32(np.asarray(x).tobytes()) for name, x in engine.params.items()}
    answers = recipe.texts, recipe.max_tokens, recipe.temperature, recipe.seed
    _claim(work, output, _digest(target, weights, tokens, answers))

    def answer(numbers: range) -> Examples:
        rng = np.random.default_rng([recipe.seed, numbers.start])
        params = SamplingParams(max_tokens=recipe.max_tokens, temperature=recipe.temperature)
        chosen = texts.choose_prompts(engine, prompts, numbers, rng)
        return examples.read(
            engine.model, config.taps, texts.answered(engine, chosen, params, rng), context=8
        )

    shards, total = [], max(recipe.texts, len(prompts))
    for first in range(0, total, TEXTS_PER_SHARD):
        yield Progress("generating", first, total)
        make = functools.partial(answer, range(total)[first : first + TEXTS_PER_SHARD])
        shards.append(_shard(work / f"examples-{first}", make))
    yield Progress("generating", total, total)
    engine.sleep()

    counts = np.sum([np.bincount(shard.best, minlength=target.vocab_size) for shard in shards], 0)
    teacher = objective.Teacher.of(target, engine.params, head.frequent_tokens(counts, size))
    transform = objective.optimizer(recipe.learning_rate, recipe.updates)
    params: Any = head.init(config, teacher, jax.random.key(recipe.seed))
    done, state = 0, transform.init(params)
    checkpoint = work / f"{_digest(recipe)}.npz"  # another recipe starts over on the same examples
    if checkpoint.exists():
        with np.load(checkpoint) as saved:
            done, params, state = jax.tree.unflatten(
                jax.tree.structure((done, params, state)), saved.values()
            )

    update = jax.jit(functools.partial(objective.update, config, transform, steps=recipe.steps))
    saved_at, average = time.monotonic(), None
    for step in range(int(done), recipe.updates):
        batch = examples.sample(
            shards,
            np.random.default_rng([recipe.seed, step]),
            recipe.batch,
            recipe.length + recipe.steps,
        )
        params, state, value, accuracies = update(params, state, teacher, batch)
        if not np.isfinite(value):
            raise ValueError(f"the loss became {value} at update {step}: lower the learning rate")
        latest = np.append(value, accuracies)
        average = latest if average is None else 0.9 * average + 0.1 * latest
        if time.monotonic() - saved_at > SECONDS_PER_CHECKPOINT:
            _save_arrays(checkpoint, jax.tree.leaves((step + 1, params, state)))
            saved_at = time.monotonic()
        yield Progress(
            "training", step + 1, recipe.updates, float(average[0]), tuple(average[1:].tolist())
        )
    head.save(output, target, params, teacher, target_name)
    shutil.rmtree(work)
