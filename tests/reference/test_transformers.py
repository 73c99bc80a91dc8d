"""Comparisons with transformers. They are skipped where it and torch are not installed."""

import functools

import jax
import numpy as np
import pytest
from support import SMOL, log_softmax

from jax_spec import Engine, SamplingParams, models, ragged
from jax_spec.models.pickled import read_pickled

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
torch.set_num_threads(1)  # its threads crawl beside another busy test process

CHATS = [
    [{"role": "user", "content": text}]
    for text in ("Why is the sky blue?", "Name one colour.", "Say 'la la la' again and again.")
]


@functools.cache
def theirs(dtype="float32"):
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=getattr(torch, dtype))


@pytest.fixture(scope="module")
def engine():
    return Engine.from_pretrained(SMOL, dtype="float32", slots=4)


@jax.jit
def all_logits(model, ids):
    count, zero, blocks = np.int32([len(ids)]), np.int32([0]), -(-len(ids) // 16)
    batch = ragged.pack_chunks(
        zero,
        np.int32([range(blocks)]),
        zero,
        count,
        count,
        ids[None],
        rows=len(ids),
        logit_rows=len(ids),
    )
    return model.forward(model.init_cache(ragged.Layout(1, len(ids), blocks)), batch)[1].logits


def their_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([list(ids)])).logits[0].double().numpy()


def their_tokens(prompt, **options):
    output = theirs().generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt)),
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    rows = [row[len(prompt) :].tolist() for row in output.sequences]
    return [row[: row.index(2) + 1] if 2 in row else row for row in rows], output


def test_the_chat_template_and_the_tokenizer(engine):
    # AutoTokenizer would rebuild GPT-2's rules, and lose the digit rule of tokenizer.json.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(SMOL)
    chat = [
        {"role": "system", "content": "Sei kurz. 你好"},
        *CHATS[0],
        {"role": "assistant", "content": " 1234\n"},
        *CHATS[1],
    ]
    for messages in chat, CHATS[0]:
        assert engine.encode(messages) == tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )


def test_greedy_tokens(engine):
    for out in engine.generate(CHATS, SamplingParams(temperature=0, max_tokens=40)):
        assert [out.token_ids] == their_tokens(out.prompt_token_ids, max_new_tokens=40)[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_logits_err_no_more_than_transformers_own_rounding(engine, dtype):
    """The tolerance is derived from how far transformers, in this dtype, is from itself in f64."""
    [out] = engine.generate(CHATS[:1], SamplingParams(temperature=0, max_tokens=40))
    ids = np.int32(out.prompt_token_ids + out.token_ids)
    exact = their_logits(theirs("float64"), ids)
    ours = all_logits(Engine.from_pretrained(SMOL, dtype=dtype).model, ids) - exact
    allowed = their_logits(theirs(dtype), ids) - exact
    # One chain of additions errs a few times more than their blocked sums. In bf16 we round less.
    factor = 6 if dtype == "float32" else 1
    assert np.abs(ours).max() <= factor * np.abs(allowed).max()
    assert np.std(ours) <= factor * np.std(allowed)


@pytest.mark.parametrize(
    ("ours", "options"),
    [
        ({"repetition_penalty": 1.4}, {"repetition_penalty": 1.4}),
        (
            {"no_repeat_ngram_size": 2, "min_tokens": 20},
            {"no_repeat_ngram_size": 2, "min_new_tokens": 20},
        ),
        (
            {"bad_words": [[4461], [314, 253], [260, 6376, 314]], "logit_bias": {28: 3.0}},
            {
                "bad_words_ids": [[4461], [314, 253], [260, 6376, 314]],
                "sequence_bias": [[[28], 3.0]],
            },
        ),
    ],
    ids=["repetition", "n-grams", "bans"],
)
def test_penalties_and_bans(engine, ours, options):
    completions = engine.generate(CHATS, SamplingParams(temperature=0, max_tokens=24, **ours))
    assert completions != engine.generate(CHATS, SamplingParams(temperature=0, max_tokens=24))
    for out in completions:
        assert [out.token_ids] == their_tokens(out.prompt_token_ids, max_new_tokens=24, **options)[
            0
        ]


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 4},
        {"num_beams": 3, "early_stopping": True, "length_penalty": 0.0, "repetition_penalty": 1.3},
        {
            "num_beams": 2,
            "early_stopping": "never",
            "length_penalty": 2.0,
            "no_repeat_ngram_size": 3,
        },
    ],
    ids=str,
)
def test_beam_search(engine, options):
    width = options["num_beams"]
    for chat in CHATS[1], [{"role": "user", "content": "What is the capital of Spain?"}]:
        completions = engine.generate([chat], SamplingParams(n=width, max_tokens=18, **options))
        tokens, output = their_tokens(
            engine.encode(chat), max_new_tokens=18, num_return_sequences=width, **options
        )
        assert [out.token_ids for out in completions] == tokens
        np.testing.assert_allclose(
            [out.score for out in completions], output.sequences_scores, atol=1e-3
        )


LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GEMMA = {"sliding_window": 7, "head_dim": 16, "query_pre_attn_scalar": 9}
FAMILIES = {
    "mixtral": ("mixtral", {"num_local_experts": 5, "num_experts_per_tok": 2}),
    "qwen3-moe": (
        "qwen3_moe",
        {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "head_dim": 16},
    ),
    "granite-moe": (
        "granitemoe",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.1,
            "residual_multiplier": 0.4,
            "logits_scaling": 2.0,
        },
    ),
    "llama2": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_scaling": {"type": "linear", "factor": 2.0},
        },
    ),
    "llama3": ("llama", {"rope_scaling": LLAMA3, "tie_word_embeddings": True, "head_dim": 24}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}),
    "qwen3": ("qwen3", {"head_dim": 20, "rope_theta": 1e6}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"sliding_window_pattern": 3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_on_a_tiny_checkpoint(name, tmp_path, rng):
    family, options = FAMILIES[name]
    keys = options | {
        "vocab_size": 99,
        "hidden_size": 48,
        "intermediate_size": 40,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
    }
    torch.manual_seed(0)
    reference = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **keys), attn_implementation="eager"
    ).eval()
    for parameter in reference.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    reference.save_pretrained(tmp_path, max_shard_size="100KB")

    _, config = models.read_config(tmp_path)
    older = models.Config.read(keys | {"model_type": family})  # as transformers 4 wrote it
    assert (older.ropes, older.windows) == (config.ropes, config.windows)
    params, ids = models.read_params(tmp_path, config), rng.integers(99, size=70, dtype=np.int32)
    model = models.Decoder.build(config, params)
    expected = log_softmax(their_logits(reference, ids))
    np.testing.assert_allclose(log_softmax(all_logits(model, ids)), expected, atol=2e-4)
    differentiable = jax.jit(models.forward, static_argnums=0)(config, model.params(), ids[None])
    np.testing.assert_allclose(log_softmax(differentiable[0]), expected, atol=2e-4)


def test_granite_gives_the_same_greedy_tokens():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    [out] = Engine.from_pretrained(name, dtype="float32", max_len=256).generate(
        CHATS[:1], SamplingParams(temperature=0, max_tokens=32)
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # Each token is their argmax after the same text, which is greedy decoding in one pass.
    logits = their_logits(reference, out.prompt_token_ids + out.token_ids)[-33:-1]
    assert out.token_ids == logits.argmax(1).tolist()


def test_an_archive_that_torch_wrote(tmp_path):
    layer = torch.nn.Linear(5, 3).bfloat16()
    tensors = layer.state_dict() | {
        "view": torch.arange(24).reshape(4, 6).T[1:],
        "mask": torch.tensor([True, False]),
        "half": torch.nn.Parameter(torch.ones(2).half()),
    }
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    found = read_pickled(tmp_path / "pytorch_model.bin")
    assert {name: np.float32(x).tolist() for name, x in found.items()} == {
        name: x.float().tolist() for name, x in tensors.items()
    }
