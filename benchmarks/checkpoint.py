"""A model's files, and the sizes from which its speed limits and memory budget follow."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import snapshot_download
from safetensors import safe_open

BYTES_PER_VALUE = 2  # Every system races with 16-bit weights.


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    file_bytes: int
    body_parameters: int  # That one token uses, but for the embedding and the output head.
    head_parameters: int
    kv_bytes_per_token: int

    @classmethod
    def fetch(cls, model: str) -> Self:
        """Describe a folder or a hub model without reading its weights."""
        folder = Path(model)
        if not folder.is_dir():
            patterns = ["*.safetensors", "*.json", "*.jinja"]
            folder = Path(snapshot_download(model, allow_patterns=patterns))
        shards = sorted(folder.glob("*.safetensors"))
        config = json.loads((folder / "config.json").read_text())
        head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        kv_heads = config.get("num_key_value_heads") or config["num_attention_heads"]
        kv_values = 2 * config["num_hidden_layers"] * kv_heads * head_dim
        experts = config.get("num_local_experts") or config.get("num_experts") or 0
        inner = config.get("moe_intermediate_size") or config["intermediate_size"]
        asleep = (experts - config.get("num_experts_per_tok", 0)) * config["num_hidden_layers"]
        return cls(
            folder,
            file_bytes=sum(shard.stat().st_size for shard in shards),
            body_parameters=sum(map(_body_parameters, shards))
            - asleep * 3 * inner * config["hidden_size"],
            head_parameters=config["vocab_size"] * config["hidden_size"],
            kv_bytes_per_token=kv_values * BYTES_PER_VALUE,
        )

    @property
    def decode_bytes_per_token(self) -> int:
        """A step reads the whole output head but only one row of the embedding."""
        return (self.body_parameters + self.head_parameters) * BYTES_PER_VALUE

    @property
    def prefill_flops_per_token(self) -> int:
        """The output head is left out because only a prompt's last token needs logits."""
        return 2 * self.body_parameters

    def memory_budget(self, tokens: int) -> float:
        """The bytes that jax_spec allows itself when its longest request holds `tokens`."""
        return 1.25 * self.file_bytes + tokens * self.kv_bytes_per_token + 1e9


def _body_parameters(shard: Path) -> int:
    with safe_open(shard, "numpy") as tensors:
        return sum(
            math.prod(tensors.get_slice(name).get_shape())
            for name in tensors.offset_keys()
            if not name.endswith(("embed_tokens.weight", "lm_head.weight"))
        )
