"""Random heads in each published layout, with their forward passes written anew in NumPy."""

import io
import json
import pickle
import sys
import types
import zipfile
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
from safetensors.numpy import save_file
from support import TINY

H, INNER, V, DRAFT_V, HEADS, KV_HEADS, SIZE = 40, 24, 264, 100, 4, 2, 10
LLAMA = {
    key: TINY[key]
    for key in ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads")
} | {
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "max_position_embeddings": 8,  # fewer than any test uses
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
}
KEPT = np.sort(np.random.default_rng(0).permutation(V)[:DRAFT_V])


def torch_save(tensors, path):
    """The archive that `torch.save` writes, without torch."""
    torch, utils = types.ModuleType("torch"), types.ModuleType("torch._utils")
    rebuild = utils._rebuild_tensor_v2 = type(
        "_rebuild_tensor_v2", (), {"__module__": "torch._utils"}
    )
    storages = {}
    for dtype, name in {
        "float32": "FloatStorage",
        "int64": "LongStorage",
        "bool": "BoolStorage",
    }.items():
        storages[dtype] = type(name, (), {"__module__": "torch"})
        setattr(torch, name, storages[dtype])

    class Pickler(pickle.Pickler):
        def reducer_override(self, x):
            if not isinstance(x, np.ndarray):
                return NotImplemented
            return rebuild, (
                memoryview(x),
                0,
                x.shape,
                tuple(s // x.itemsize for s in x.strides),
                False,
                {},
            )

        def persistent_id(self, x):
            if isinstance(x, memoryview):
                archive.writestr(f"archive/data/{id(x.obj)}", x.tobytes())
                return "storage", storages[x.obj.dtype.name], str(id(x.obj)), "cpu", x.obj.size

    with (
        zipfile.ZipFile(path, "w") as archive,
        mock.patch.dict(sys.modules, {"torch": torch, "torch._utils": utils}),
    ):
        Pickler(data := io.BytesIO(), 2).dump(tensors)
        archive.writestr("archive/data.pkl", data.getvalue())


def rms(x, weight):
    return weight * x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)


def silu(x):
    return x / (1 + np.exp(-x))


@dataclass
class Head:
    config: dict
    shapes: dict
    file: str = "model.safetensors"
    extras: dict = field(default_factory=dict)

    def __post_init__(self):
        rng = np.random.default_rng(0)
        self.w = {
            name: np.float32(rng.normal("norm" in name, shape[-1] ** -0.5, shape))
            for name, shape in self.shapes.items()
        }

    def write(self, folder):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config))
        (save_file if self.file.endswith("safetensors") else torch_save)(
            self.w | self.extras, folder / self.file
        )
        return folder

    def project(self, name, x):
        return x @ self.w[f"{name}.weight"].T + self.w.get(f"{name}.bias", 0)


def layer_shapes(prefix, inputs, norms, biases=""):
    sizes = {
        "q": (HEADS * SIZE, inputs),
        "k": (KV_HEADS * SIZE, inputs),
        "v": (KV_HEADS * SIZE, inputs),
        "o": (H, HEADS * SIZE),
    }
    return (
        {f"{prefix}.self_attn.{x}_proj.weight": shape for x, shape in sizes.items()}
        | {f"{prefix}.self_attn.{x}_proj.bias": sizes[x][:1] for x in biases}
        | {
            f"{prefix}.mlp.{x}_proj.weight": shape
            for x, shape in {"gate": (INNER, H), "up": (INNER, H), "down": (H, INNER)}.items()
        }
        | {f"{prefix}.{norm}.weight": (H,) for norm in ["post_attention_layernorm", *norms]}
    )


@dataclass
class Eagle(Head):
    prefix: str = "layers.0"
    taps: tuple = (8,)

    def layer(self, prefix, residual, inputs):
        q, k, v = (
            self.project(f"{prefix}.self_attn.{x}_proj", inputs).reshape(len(inputs), -1, SIZE)
            for x in "qkv"
        )
        turns = np.exp(
            1j * np.outer(np.arange(len(inputs)), 500.0 ** (-np.arange(0, SIZE, 2) / SIZE))
        )[:, None]
        q, k = ((x[..., : SIZE // 2] + 1j * x[..., SIZE // 2 :]) * turns for x in (q, k))
        scores = np.einsum("qhd,khd->hqk", q, np.repeat(k, 2, 1).conj()).real / SIZE**0.5
        weights = np.tril(np.exp(scores))
        mixed = np.einsum(
            "hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), np.repeat(v, 2, 1)
        )
        a = residual + self.project(f"{prefix}.self_attn.o_proj", mixed.reshape(len(inputs), -1))
        x = rms(a, self.w[f"{prefix}.post_attention_layernorm.weight"])
        return a + self.project(
            f"{prefix}.mlp.down_proj",
            silu(self.project(f"{prefix}.mlp.gate_proj", x))
            * self.project(f"{prefix}.mlp.up_proj", x),
        )

    def logits(self, target, hidden, text, drafted):
        """After `text` and the `drafted` tokens. `hidden[tap]` lacks the text's last token."""
        states, tokens = self.absorb([hidden[tap] for tap in self.taps]), [*text[1:], *drafted]
        embedded = self.w.get("embed_tokens.weight", target["model.embed_tokens.weight"])[tokens]
        for _ in range(len(drafted) + 1):
            fed_back, logits = self.step(target, embedded[: len(states)], states)
            states = np.vstack([states, fed_back[-1]])
        return logits[-1]

    def absorb(self, features):
        return features[0]

    def step(self, target, embedded, states):
        z = self.project(
            "fc" if "fc.weight" in self.w else "fusion_fc", np.hstack([embedded, states])
        )
        g = self.layer(self.prefix, z, z)
        if "layers.1.input_layernorm.weight" in self.w:
            g = self.layer("layers.1", g, rms(g, self.w["layers.1.input_layernorm.weight"]))
        return g, g @ target["lm_head.weight"].T


class Eagle3(Eagle):
    def absorb(self, features):
        if self.config.get("fc_norm"):
            features = [rms(x, self.w[f"fc_norm.{i}.weight"]) for i, x in enumerate(features)]
        joined = np.hstack(features)
        joined = (
            rms(joined, self.w["input_norm.weight"])
            if self.config.get("norm_before_fc")
            else joined
        )
        return self.project("fc", joined) if "fc.weight" in self.w else joined

    def step(self, target, embedded, states):
        normed = rms(states, self.w[f"{self.prefix}.hidden_norm.weight"])
        inputs = np.hstack([rms(embedded, self.w[f"{self.prefix}.input_layernorm.weight"]), normed])
        g = self.layer(
            self.prefix, normed if self.config.get("norm_before_residual") else states, inputs
        )
        final, flag = rms(g, self.w["norm.weight"]), self.config.get("norm_output")
        speculators = "speculators_model_type" in self.config
        logits = np.full((len(g), V), -np.inf)
        logits[:, KEPT if self.extras else slice(None)] = self.project(
            "lm_head", g if flag is False and not speculators else final
        )
        return final if flag and speculators else g, logits


@dataclass
class Medusa(Head):
    block: str = "{i}.{j}.linear"
    output: str = "{i}.2"

    def logits(self, target, hidden, text, drafted):
        x, i = hidden[8][-1], len(drafted)
        for j in range(2):
            x = x + silu(self.project(self.block.format(i=i, j=j), x))
        logits = np.full(V, -np.inf)
        logits[KEPT if self.extras else slice(None)] = (
            self.w.get(f"{self.output.format(i=i)}.weight", target["lm_head.weight"]) @ x
        )
        return logits


def medusa(config, block, output, rows=V, bias=True, **options):
    blocks = [block.format(i=i, j=j) for i in range(3) for j in range(2)]
    shapes = {f"{name}.weight": (H, H) for name in blocks} | {
        f"{name}.bias": (H,) for name in blocks if bias
    }
    return Medusa(
        config,
        shapes | {f"{output.format(i=i)}.weight": (rows, H) for i in range(3) if rows},
        block=block,
        output=output,
        **options,
    )


def eagle3(config, prefix="midlayer", more=(), taps=(2, 4, 5), reduced=True, biases="", **options):
    shapes = layer_shapes(prefix, 2 * H, ["input_layernorm", "hidden_norm"], biases) | {
        "norm.weight": (H,),
        "lm_head.weight": (DRAFT_V if reduced else V, H),
    }
    shapes |= ({"fc.weight": (H, 3 * H)} if len(taps) == 3 else {}) | dict(more)
    extras = (
        {"d2t": KEPT - np.arange(DRAFT_V), "t2d": np.isin(np.arange(V), KEPT)} if reduced else {}
    )
    return Eagle3(
        config | ({"draft_vocab_size": DRAFT_V} if reduced else {}),
        shapes,
        extras=extras,
        prefix=prefix,
        taps=taps,
        **options,
    )


SPECULATORS = {"speculators_model_type": "eagle3", "transformer_layer_config": LLAMA}
EMBEDDING = {"embed_tokens.weight": (V, H)}

# For a target of eight layers.
LAYOUTS = {
    "eagle": Eagle(
        LLAMA | {"qkv_bias": True},
        EMBEDDING
        | {"fc.weight": (H, 2 * H), "fc.bias": (H,)}
        | layer_shapes("layers.0", H, [], "qkv")
        | layer_shapes("layers.1", H, ["input_layernorm"], "qkv"),
        "pytorch_model.bin",
    ),
    "eagle-speculators": Eagle(
        {"transformer_layer_config": LLAMA},
        {"fusion_fc.weight": (H, 2 * H)} | layer_shapes("transformer", H, []),
        prefix="transformer",
    ),
    "eagle3": eagle3(LLAMA, more=EMBEDDING, file="pytorch_model.bin"),
    "eagle3-specforge": eagle3(
        LLAMA
        | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}, "norm_output": False},
        taps=(1, 3, 7),
    ),
    "eagle3-one-feature": eagle3(
        LLAMA | {"eagle_config": {"use_aux_hidden_state": False}, "attention_bias": True},
        taps=(8,),
        reduced=False,
        biases="qkvo",
    ),
    "eagle3-speculators": eagle3(
        SPECULATORS
        | {
            "eagle_aux_hidden_state_layer_ids": [0, 2, 6],
            "norm_before_residual": True,
            "norm_before_fc": True,
            "norm_output": True,
        },
        "layers.0",
        {"input_norm.weight": (3 * H,)},
        taps=(0, 2, 6),
    ),
    "eagle3-fc-norm": eagle3(
        SPECULATORS | {"fc_norm": True}, "layers.0", {f"fc_norm.{i}.weight": (H,) for i in range(3)}
    ),
    "medusa": medusa({"medusa_num_heads": 2}, "{i}.{j}.linear", "{i}.2", file="medusa_lm_head.pt"),
    "medusa-legacy": medusa(
        {}, "{i}.{j}.linear", "none", rows=0, file="medusa_lm_head.safetensors"
    ),
    "medusa-vllm": medusa(
        {},
        "medusa_heads.blocks.{i}.layers.{j}",
        "medusa_heads.lm_heads.{i}",
        DRAFT_V,
        bias=False,
        extras={"token_map": KEPT},
    ),
}
