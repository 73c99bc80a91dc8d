"""Writing a Llama checkpoint as the GGUF file that llama.cpp loads."""

import hashlib
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, LlamaConfig

CACHE = Path.home() / ".cache/jax_spec/benchmarks"
DTYPES = {
    "f16": (torch.float16, gguf.GGMLQuantizationType.F16),
    "bf16": (torch.bfloat16, gguf.GGMLQuantizationType.BF16),
    "q8": (None, gguf.GGMLQuantizationType.Q8_0),  # for draft models
}


def export(folder: Path, dtype: str) -> Path:
    """Return the checkpoint's GGUF file, writing it unless it is cached."""
    shards = sorted(folder.glob("*.safetensors"))
    sources = [(str(f.resolve()), f.stat().st_mtime) for f in [folder / "config.json", *shards]]
    file = CACHE / f"{hashlib.sha256(repr(sources).encode()).hexdigest()[:16]}-{dtype}.gguf"
    if file.exists():
        return file

    config = AutoConfig.from_pretrained(folder)
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise ValueError("only Llama models without RoPE scaling can be exported for llama.cpp")
    CACHE.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(".partial")  # An interrupted export must not pass for a whole one.
    writer = gguf.GGUFWriter(partial, "llama")
    _add_config(writer, config)
    _add_weights(writer, config, shards, dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.replace(file)


def _add_config(writer: gguf.GGUFWriter, config: LlamaConfig) -> None:
    writer.add_tokenizer_model("none")  # The race feeds token ids.
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_weights(
    writer: gguf.GGUFWriter, config: LlamaConfig, shards: list[Path], dtype: str
) -> None:
    torch_dtype, ggml_dtype = DTYPES[dtype]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for shard in shards:
        for name, weight in load_file(shard).items():
            gguf_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if ".q_proj." in name or ".k_proj." in name:
                weight = _interleave_halves(weight, config.head_dim)
            if weight.ndim == 1:  # llama.cpp's norms and biases are f32.
                writer.add_tensor(gguf_name, weight.float().numpy())
            elif torch_dtype is None:
                blocks = gguf.quantize(weight.float().numpy(), ggml_dtype)
                writer.add_tensor(gguf_name, blocks, raw_dtype=ggml_dtype)
            else:  # As raw bytes, because numpy has no bf16.
                raw = weight.to(torch_dtype).view(torch.uint8).numpy()
                writer.add_tensor(gguf_name, raw, raw_dtype=ggml_dtype)


def _interleave_halves(weight: torch.Tensor, head_dim: int) -> torch.Tensor:
    """RoPE pairs row i of a head with row i + head_dim/2 here, and neighbours in llama.cpp."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
