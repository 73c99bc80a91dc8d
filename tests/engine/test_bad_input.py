import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import TINY, exactly, small_engine, tiny

from jax_spec import Engine, SamplingParams
from jax_spec.models import read_params


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "prompt 1: the prompt is empty"),
        ([], "empty"),
        ([1] * 160, "160 tokens"),
        ("x" * 10**7, "characters"),
        ([264], "264, not a token id"),
        ([-1], "not a token id"),
        ([1.5], "not a token id"),
        (7, "a prompt is text"),
        ("\ud800", "not valid Unicode"),
        ([{"content": "hi"}], "role"),
        ([{"role": "user", "content": 5}], "must be text"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_prompt_is_refused_and_the_engine_keeps_working(lookup, prompt, message):
    with pytest.raises(ValueError, match=message):
        lookup.generate(["fine", prompt])
    assert not lookup.busy
    assert len(lookup.generate([[1] * 159])[0].token_ids) == 1


@pytest.mark.parametrize(
    "option",
    [
        {"max_len": 161},
        {"tree_size": 0},
        {"tree_size": 999},
        {"dtype": "int8"},
        {"verify": "hope"},
        {"slots": 0},
        {"cache_bytes": 10},
        {"draft": 5},
        {"draft_options": {"levels": 4}},
        {"draft_options": {"depth": 4}, "draft": "some/model"},
        {"seed": "x"},
        {"limits": {"bad_words": 10**9}},
        {"limits": {"badwords": 1}},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(folder, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Engine.from_pretrained(folder, **option)


@pytest.mark.parametrize("option", [{"depth": 0}, {"width": 2.0}, {"table_size": 2**40}], ids=str)
def test_a_bad_size_for_lookup_is_refused_by_name(folder, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Engine.from_pretrained(folder, draft_options=option)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "yarn"),
        ({"rope_scaling": "linear"}, "wrong type"),
        ({"hidden_act": "relu"}, "relu"),
        ({"hidden_size": -4}, "hidden_size"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"num_hidden_layers": 4}, "lack tensors: model.layers.3"),
        ({"num_hidden_layers": 2}, "unknown tensors: model.layers.2"),
        ({"intermediate_size": 64}, "gate_proj.weight has shape"),
        ({"intermediate_size": 2**24, "hidden_size": 2**16}, r"weights need \d+\.\d+ GiB"),
    ],
    ids=str,
)
def test_an_unsupported_config_is_refused_by_name(copy, change, message):
    (copy / "config.json").write_text(json.dumps(TINY | change))
    with pytest.raises(ValueError, match=message):
        Engine.from_pretrained(copy)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "tokenizer.json", "generation_config.json"]
)
def test_a_truncated_file_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{name} is (missing or )?damaged"):
        Engine.from_pretrained(copy)


def test_an_unknown_model_is_named(tmp_path):
    with pytest.raises(ValueError, match="nowhere' is not a folder"):
        Engine.from_pretrained(tmp_path / "nowhere")
    with pytest.raises(ValueError, match=r"has no config\.json"):
        Engine.from_pretrained(tmp_path)


def test_shards_load_through_symlinks_and_only_from_their_folder(copy, tmp_path, lookup):
    (copy / "model.safetensors").unlink()
    params = tiny()[1] | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(5, np.float32)}
    shards = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(params)}
    for shard in set(shards.values()):
        save_file(
            {name: params[name] for name in shards if shards[name] == shard}, tmp_path / shard
        )
        (copy / shard).symlink_to(tmp_path / shard)
    index, seeded = copy / "model.safetensors.index.json", SamplingParams(seed=0)
    index.write_text(json.dumps({"weight_map": shards}))
    assert exactly(small_engine(copy).generate(["hi"], seeded)) == exactly(
        lookup.generate(["hi"], seeded)
    )

    index.write_text(
        json.dumps({"weight_map": {name: f"../{shard}" for name, shard in shards.items()}})
    )
    with pytest.raises(ValueError, match="outside its folder"):
        small_engine(copy)


def test_granites_tensors_load_under_either_spelling(tmp_path):
    config, params = tiny(model_type="granitemoe", num_local_experts=3, num_experts_per_tok=2)
    recent = {
        "router.layer.weight": "router.weight",
        "input_linear.weight": "experts.gate_up_proj",
        "output_linear.weight": "experts.down_proj",
    }
    renamed = {
        re.sub("|".join(recent), lambda old: recent[old[0]], name): x for name, x in params.items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    assert renamed.keys() != params.keys()
    np.testing.assert_equal(dict(read_params(tmp_path, config)), params)


def test_a_request_that_the_cache_cannot_hold_is_refused_at_once(folder):
    engine = small_engine(folder, cache_bytes=2 * 3 * 2 * 2 * 16 * 16 * 2)
    with pytest.raises(ValueError, match="48 tokens of cache, and there is room for 32"):
        engine.add([1] * 20, SamplingParams(max_tokens=20))


PAST_THE_LIMITS = """
import resource, sys
import numpy as np, pytest
from jax_spec import Engine, SamplingParams

engine, huge = Engine.from_pretrained(sys.argv[1], draft=None), 10**12
with open("/proc/self/statm") as sizes:
    mapped = int(sizes.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**29, -1))
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(resource.getrusage(0)[:2])) + 20, -1))

chat = [{"role": "user", "content": "a"}]
for prompt in range(huge), np.broadcast_to(1, huge), "a" * 10**8, chat * 10**7:
    with pytest.raises(ValueError, match="max_len"):
        engine.generate([prompt])
for name, value in [
    ("n", huge), ("num_beams", 10**9), ("logprobs", 10**9), ("stop", ["a"] * 10**7),
    ("stop", "a" * 10**8), ("stop_token_ids", range(10**9)), ("stop_words", [range(10**9)]),
    ("stop_words", [[1]] * 10**5), ("bad_words", ["a" * 10**8]),
    ("bad_words", [[1] * 1000] * 10**5),
    ("bad_words", ["a" * 1000] * 10**5), ("no_repeat_ngram_size", huge),
]:
    with pytest.raises(ValueError, match=name):
        engine.generate(["a"], SamplingParams(**{name: value}))
with pytest.raises(ValueError, match="tree_size"):
    Engine.from_pretrained(sys.argv[1], tree_size=huge)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_input_past_the_limits_is_refused_under_caps_on_memory_and_time(folder):
    subprocess.run([sys.executable, "-P", "-c", PAST_THE_LIMITS, folder], check=True)
