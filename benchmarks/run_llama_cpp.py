"""llama.cpp through its C API: the high-level Python wrapper would add time to every token.

No one setting is its best at everything. Flash attention over a mapped file prefills fastest;
`for_decode` turns flash attention off and puts the weights on huge pages, which decodes faster
after a long prompt. The race runs both, and takes the better for each metric.
"""

import logging
import re
from pathlib import Path

import llama_cpp as llama
import numpy as np

from benchmarks import machine
from benchmarks.timing import Emit, Result, Workload, measure


def run(workload: Workload, gguf_file: Path, for_decode: bool) -> Result:
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama.llama_backend_init()
    model = _load(gguf_file, for_decode)
    context = llama.llama_init_from_model(model, _context_params(workload, for_decode))
    vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def next_token(ids: list[int]) -> int:
        tokens = (llama.llama_token * len(ids))(*ids)
        if status := llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError(f"llama_decode failed with status {status}")
        logits = llama.llama_get_logits_ith(context, -1)
        return int(np.ctypeslib.as_array(logits, (vocab_size,)).argmax())

    def generate(prompt: list[int], emit: Emit) -> None:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        ids = prompt
        for step in range(1, workload.max_tokens + 1):
            ids = [next_token(ids)]
            emit(ids, step)
            if ids[0] in workload.end_ids:
                break

    # The report names the build's instruction sets, since a generic build would lose unfairly.
    features = re.findall(r"(\w+) = 1", llama.llama_print_system_info().decode())
    versions = f"llama-cpp-python {llama.__version__} ({' '.join(features)})"
    return measure(generate, workload, versions)


def _load(gguf_file: Path, for_decode: bool) -> llama.llama_model_p:
    params = llama.llama_model_default_params()
    if for_decode:  # Into malloc's memory, for which the race has asked glibc for huge pages.
        params.load_mode = llama.LLAMA_LOAD_MODE_NONE
    if model := llama.llama_model_load_from_file(bytes(gguf_file), params):
        return model
    raise RuntimeError(f"llama.cpp could not load {gguf_file}")


def _context_params(workload: Workload, for_decode: bool) -> llama.llama_context_params:
    """The defaults stay for the micro-batch (512) and the KV type (f16): no other was faster."""
    params = llama.llama_context_default_params()
    params.n_ctx = params.n_batch = workload.max_len
    params.n_threads = params.n_threads_batch = machine.threads()
    params.flash_attn_type = int(not for_decode)
    return params
