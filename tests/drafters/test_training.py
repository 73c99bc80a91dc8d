import itertools
import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import END_OF_TURN, random_prompts, small_engine

from jax_spec import Engine, SamplingParams, training
from jax_spec.training import run, texts

RECIPE = training.Recipe(
    texts=96,
    max_tokens=40,
    temperature=0.3,
    draft_vocab_size=200,
    updates=150,
    batch=4,
    length=48,
    steps=2,
    learning_rate=2e-2,
)
PROMPTS = random_prompts(np.random.default_rng(0), 64, longest=40)
UNSEEN = random_prompts(np.random.default_rng(1), 8, longest=60)
GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)


@pytest.fixture(scope="module")
def trained(plain, tmp_path_factory):
    output = tmp_path_factory.mktemp("training") / "head"
    return output, list(training.train(plain, PROMPTS, output, RECIPE))


def test_the_head_learns_and_leaves_only_itself(trained):
    output, progress = trained
    first, *_, last = (now for now in progress if now.stage == "training")
    assert last.acceptance[0] > first.acceptance[0] + 0.3
    assert sorted(path.name for path in output.parent.rglob("*")) == [
        "config.json",
        "head",
        "model.safetensors",
    ]
    assert json.loads((output / "config.json").read_text())["speculators_model_type"] == "eagle3"


def test_acceptance_is_the_same_in_training_and_in_the_engine_however_chunked(
    trained, folder, plain
):
    output = trained[0]
    options = {"draft_options": {"choices": [[0], [0, 0]]}, "tree_size": None, "slots": 1}
    whole, chunked = (
        small_engine(folder, draft=output, token_budget=budget, **options).generate(UNSEEN, GREEDY)
        for budget in (64, 5)
    )
    assert [out.steps for out in whole] == [out.steps for out in chunked]

    params = load_file(output / "model.safetensors")
    token_ids = np.flatnonzero(params.pop("t2d"))
    assert (token_ids == np.arange(200) + params.pop("d2t")).all()
    config = training.head_config(plain.config, 200)
    teacher = training.Teacher.of(plain.config, plain.params, token_ids)
    unrolled, steps = jax.jit(training.unroll, static_argnums=(0, 4)), 0
    for out in whole:
        text = out.prompt_token_ids + out.token_ids
        examples = training.read(plain.model, config.taps, [text + [0] * (110 - len(text))])
        states = unrolled(config, params, teacher, jax.tree.map(lambda x: x[None], examples), 2)
        guesses = token_ids[np.argmax(np.concatenate(states) @ teacher.output.T, -1)]
        root, steps = len(out.prompt_token_ids), steps + 1
        while root < len(text) - 1:
            first, second = (
                root + 1 + j < len(text) and guesses[j, root - 1] == text[root + 1 + j]
                for j in range(2)
            )
            root, steps = root + 1 + first + (first and second), steps + 1
    assert steps < 0.75 * 40 * len(UNSEEN)
    assert sum(out.steps for out in whole) == pytest.approx(
        steps, rel=0.04
    )  # the Engine's head is int8


def test_invented_prompts_keep_their_own_chat_and_the_opening_of_its_last_message(plain, rng):
    system, user = (
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Why not?"},
    )
    given = [[user], [system, user], "Raw text"]
    chosen = texts.choose_prompts(plain, given, range(2, 9), rng)
    assert chosen[0] == plain.encode(given[2])
    assert len(set(map(tuple, [*map(plain.encode, given), *chosen]))) == 9
    openings = ["user: Why", "system: Be brief.user: Why", "Ra"]
    for number, prompt in enumerate(chosen, 2):
        assert plain.tokenizer.decode(prompt).startswith(openings[number % 3])
        assert (prompt[-1] == END_OF_TURN) == (number % 3 < 2)


def test_an_interrupted_run_resumes_to_the_same_head(trained, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "SECONDS_PER_CHECKPOINT", 0)
    list(itertools.islice(training.train(plain, PROMPTS, tmp_path / "head", RECIPE), 9))
    assert not (tmp_path / "head").exists()
    with pytest.raises(ValueError, match="another run"):
        next(training.train(plain, PROMPTS, tmp_path / "head", replace(RECIPE, seed=1)))
    moved = Engine(plain.config, {name: 2 * x for name, x in plain.params.items()}, draft=None)
    monkeypatch.setattr(moved, "encode", plain.encode)
    with pytest.raises(ValueError, match="another run"):
        next(training.train(moved, PROMPTS, tmp_path / "head", RECIPE))
    with monkeypatch.context() as patch:  # another rate starts over, and generates nothing
        patch.setattr(texts, "answered", None)
        slower = training.train(
            plain, PROMPTS, tmp_path / "head", replace(RECIPE, learning_rate=1e-4)
        )
        assert next(now.done for now in slower if now.stage == "training") == 1

    monkeypatch.undo()
    resumed = [
        now.done
        for now in training.train(plain, PROMPTS, tmp_path / "head", RECIPE)
        if now.stage == "training"
    ]
    assert resumed[0] == 8
    assert (tmp_path / "head/model.safetensors").read_bytes() == (
        trained[0] / "model.safetensors"
    ).read_bytes()
    with pytest.raises(ValueError, match="already exists"):
        next(training.train(plain, PROMPTS, tmp_path / "head", RECIPE))
