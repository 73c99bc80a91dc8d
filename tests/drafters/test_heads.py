"""Each head drafts what its NumPy twin does. A lossless verifier would hide any wrong wiring."""

import functools
import json
import os
import pickle
import zipfile
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from published import LAYOUTS, torch_save
from support import log_softmax, tiny, write_model

from jax_spec import SamplingParams, decode, drafters, ragged, speculate
from jax_spec.drafters import layouts, loading, neural
from jax_spec.drafters.calibration import Calibration
from jax_spec.models import Decoder
from jax_spec.models.decoder import for_inference
from jax_spec.models.pickled import read_pickled
from jax_spec.tree import Tree

PROMPT = [5, 9, 200, 31, 77, 5, 9, 14, 250, 3, 8, 8, 120, 45, 6, 99, 100, 17]
LIMITS = decode.Limits(vocab_size=264, max_len=48, logit_bias=0, bad_words=0, logprobs=0)


@functools.cache
def target():
    config, params = tiny(num_hidden_layers=8, torch_dtype="float32")
    return config, params, Decoder.build(config, params)


@jax.jit
def all_hidden(model, ids, count):
    zero = jnp.zeros(1, jnp.int32)
    batch = ragged.pack_chunks(
        zero, jnp.arange(3)[None], zero, count[None], zero, ids[None], rows=48, logit_rows=1
    )
    return model.forward(model.init_cache(ragged.Layout(1, 48, 3)), batch, tuple(range(9)))[
        1
    ].hidden


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_head_equals_its_numpy_twin_after_chunks_and_accepted_paths(name, tmp_path, monkeypatch):
    # Exact weights, and the head's own probabilities as the scores of the tree.
    for module in loading, layouts:
        monkeypatch.setattr(module, "for_drafting", for_inference)
    monkeypatch.setattr(
        neural, "anticipate", lambda context, level, tokens, probs, sharpness: probs
    )
    monkeypatch.setattr(Calibration, "correct", lambda self, found, *_: found)
    head, (config, params, model) = LAYOUTS[name], target()
    drafter = drafters.load(
        head.write(tmp_path / "head"), config, lookup=False, levels=3, width=2, children=2
    )
    forced = decode.Processor(
        0,
        lambda _, logits: jnp.where(jnp.arange(264) == 7, logits, -jnp.inf),
        lambda state, _: state,
    )

    @jax.jit
    def drafts(model, drafter):
        text = decode.setup(
            decode.init(1, LIMITS, forced),
            np.arange(1),
            decode.prepare(LIMITS, [PROMPT], SamplingParams(temperature=0)),
        )
        start = speculate.init(model, drafter, text, tree_size=11)
        half_right = jnp.array([[0, 8, 7, 9, 7]]), jnp.array([[-1, 0, 0, 2, 2]])
        trees = start.trees.unpack(jnp.arange(1), Tree.of(*half_right), 264)

        def once(state, _):
            state = replace(state, trees=trees)
            state, _ = speculate.step(model, drafter, state, rows=7)
            return state, (state.decode.lengths[0], state.trees.tree)

        return jax.lax.scan(once, start, length=5)[1]

    lengths, trees = jax.device_get(drafts(model, drafter))
    assert lengths.tolist() == [18, 18, 19, 22, 25]
    for step in 2, 4:
        text = (PROMPT + [7] * 30)[: lengths[step]]
        tree = jax.tree.map(lambda x, step=step: x[step, 0], trees)
        hidden = [
            np.float64(x[: len(text) - 1])
            for x in all_hidden(model, np.int32((text * 3)[:48]), np.int32(len(text)))
        ]
        drafted = {0: []}
        for node, parent in list(enumerate(tree.parents))[1:]:
            drafted[node] = [*drafted[parent], tree.tokens[node]]
            expected = log_softmax(head.logits(params, hidden, text, drafted[parent]))
            assert tree.tokens[node] in np.argsort(-expected)[:2]
            assert np.log(tree.probs[node] / tree.probs[parent]) == pytest.approx(
                expected[tree.tokens[node]], abs=1e-3
            )
        assert max(map(len, drafted.values())) == 3


def test_shards_of_pickles_give_the_same_head(tmp_path):
    config, folder = target()[0], LAYOUTS["eagle"].write(tmp_path / "head")
    whole, tensors = drafters.load(folder, config), read_pickled(folder / "pytorch_model.bin")
    (folder / "pytorch_model.bin").unlink()
    shards = {name: f"part-{i % 2}.bin" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        torch_save(
            {name: x for name, x in tensors.items() if shards[name] == shard}, folder / shard
        )
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    jax.tree.map(np.testing.assert_array_equal, drafters.load(folder, config), whole)


def test_a_pickled_tensor_needs_a_storage(tmp_path):
    torch_save({"fc.weight": np.ones((30, 30), np.float32)}, tmp_path / "whole.bin")
    with (
        zipfile.ZipFile(tmp_path / "whole.bin") as whole,
        zipfile.ZipFile(tmp_path / "cut.bin", "w") as cut,
    ):
        for name in whole.namelist():
            cut.writestr(name, b"" if "/data/" in name else whole.read(name))
    with pytest.raises(ValueError, match="no storage"):
        read_pickled(tmp_path / "cut.bin")


def test_pickled_code_never_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with zipfile.ZipFile(tmp_path / "head.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"fc.weight": Payload()}))
    with pytest.raises(ValueError, match="only tensors are allowed"):
        read_pickled(tmp_path / "head.bin")
    assert not (tmp_path / "ran").exists()


def test_a_pickled_view_cannot_leave_its_storage(tmp_path):
    torch_save({"x": np.ones(200, np.float32)}, tmp_path / "whole.bin")
    with (
        zipfile.ZipFile(tmp_path / "whole.bin") as whole,
        zipfile.ZipFile(tmp_path / "cut.bin", "w") as cut,
    ):
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: None if name.endswith("pkl") else 40])
    with pytest.raises(ValueError, match="not a readable"):
        read_pickled(tmp_path / "cut.bin")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extras": {"d2t": np.arange(100) * 5}}, "d2t names tokens outside"),
        ({"extras": {}}, "needs a d2t"),
        (
            {
                "extras": LAYOUTS["eagle3"].extras
                | {"embedding_layernorm.weight": np.ones(40, np.float32)}
            },
            "unknown tensors: embedding_layernorm",
        ),
        ({"config": LAYOUTS["eagle3"].config | {"target_hidden_size": 64}}, "hidden size of 64"),
        (
            {
                "config": LAYOUTS["eagle3"].config
                | {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}
            },
            "has 8 layers",
        ),
        ({"config": LAYOUTS["eagle3"].config | {"fc_norm": True}}, "lack tensors: fc_norm"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        drafters.load(replace(LAYOUTS["eagle3"], **change).write(tmp_path / "head"), target()[0])


def test_a_draft_model_with_another_tokenizer_is_refused(tmp_path, lookup):
    vocabulary = lookup.tokenizer.vocabulary
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    with pytest.raises(ValueError, match="another tokenizer"):
        drafters.load(write_model(tmp_path / "draft"), lookup.config, vocabulary=vocabulary)
