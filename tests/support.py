"""Tiny models and small tools that many tests share."""

import contextlib
import json

import jax
import numpy as np
import tokenizers
from safetensors.numpy import save_file

from jax_spec import Engine, kernels
from jax_spec.models import Config, random_params

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS, END_OF_TURN = 256, 257, 258
TINY = {
    "model_type": "llama",
    "vocab_size": 264,  # five more rows than the tokenizer has tokens
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 160,
    "torch_dtype": "bfloat16",
    "eos_token_id": EOS,
}
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<turn>{% endfor %}"


def tiny(seed=0, **changes):
    """A config and its weights, with logits sharp enough for drafts to be accepted."""
    config = Config.read(TINY | changes)
    params = jax.device_get(jax.jit(random_params, static_argnums=0)(config, jax.random.key(seed)))
    return config, params | {"model.norm.weight": params["model.norm.weight"] * 3}


def write_model(folder, seed=0, **changes):
    """A checkpoint whose tokenizer has one token per byte, and adds a BOS."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tiny(seed, **changes)[1], folder / "model.safetensors")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<turn>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": TINY | changes,
        "generation_config.json": {"eos_token_id": [EOS, END_OF_TURN]},
        "tokenizer_config.json": {
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": TEMPLATE,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def small_engine(folder, **options):
    """Engines that differ in no static option share their compiled programs."""
    return Engine.from_pretrained(
        folder, **{"slots": 8, "token_budget": 48, "tree_size": 12} | options
    )


def random_prompts(rng, count, longest=60):
    """Of few distinct tokens, so that lookup finds matches."""
    return [rng.integers(6, size=rng.integers(1, longest)).tolist() for _ in range(count)]


def both(kernel, *operands, **options):
    """What the handler gives, and what the plain-JAX definition gives."""
    native = jax.device_get(kernel(*operands, **options))
    with kernels.definitions():
        return native, jax.device_get(kernel(*operands, **options))


def exactly(completions):
    return [(out.token_ids, out.logprobs, out.text, out.finish_reason) for out in completions]


def lineage(parents, node):
    return [*lineage(parents, parents[node]), node] if node >= 0 else []


def log_softmax(x):
    x = np.asarray(x, np.float64)
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def assert_frequencies(samples, probs):
    """A chi-square test that a fair sampler fails about once in a million seeds."""
    probs = np.ravel(probs)
    counts, expected = np.bincount(samples, minlength=len(probs)), len(samples) * probs
    assert not counts[probs == 0].any()
    rare = expected < 5
    counts, expected = (np.append(x[~rare], x[rare].sum()) for x in (counts, expected))
    statistic, freedom = ((counts - expected) ** 2 / np.maximum(expected, 5)).sum(), len(counts) - 1
    assert statistic < freedom * (1 - 2 / (9 * freedom) + 4.75 * (2 / (9 * freedom)) ** 0.5) ** 3


@contextlib.contextmanager
def no_compilation():
    compiled = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled
