"""A llama.cpp context through its C API: the Python wrapper would add time to every token."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import llama_cpp as llama
import numpy as np

from benchmarks import machine


def version() -> str:
    """With the build's instruction sets, since a generic build would lose unfairly."""
    features = re.findall(r"(\w+) = 1", llama.llama_print_system_info().decode())
    return f"llama-cpp-python {llama.__version__} ({' '.join(features)})"


class Session:
    """The defaults stay for the micro-batch (512) and the KV type (f16): no other was faster."""

    def __init__(
        self,
        file: Path,
        max_len: int,
        *,
        flash: bool,
        mapped: bool = True,
        sequences: int = 1,
        unified: bool = False,
    ) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama.llama_backend_init()
        loading = llama.llama_model_default_params()
        if not mapped:  # Into malloc's memory, for which the race has asked glibc for huge pages.
            loading.load_mode = llama.LLAMA_LOAD_MODE_NONE
        if not (model := llama.llama_model_load_from_file(bytes(file), loading)):
            raise RuntimeError(f"llama.cpp could not load {file}")
        params = llama.llama_context_default_params()
        params.n_ctx = -(-max_len // 256) * 256 * sequences
        params.n_batch = max_len + sequences
        params.n_seq_max = sequences
        params.n_threads = params.n_threads_batch = machine.threads()
        params.flash_attn_type, params.kv_unified = int(flash), unified
        self.context = llama.llama_init_from_model(model, params)
        self.memory = llama.llama_get_memory(self.context)
        self._vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._batch = llama.llama_batch_init(params.n_batch, 0, 1)

    def decode(self, rows: Sequence[tuple[int, int, int]], outputs: int) -> None:
        """Each row is (sequence, position, token). The last `outputs` rows get logits."""
        batch, batch.n_tokens = self._batch, len(rows)
        for i, (sequence, position, token) in enumerate(rows):
            batch.token[i] = token
            batch.pos[i] = position
            batch.n_seq_id[i] = 1
            batch.seq_id[i][0] = sequence
            batch.logits[i] = i >= len(rows) - outputs
        if status := llama.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}")

    def read(self, text: Sequence[int], valid: int, outputs: int = 1, sequence: int = 0) -> None:
        """Bring a sequence's cache up to `text`, of which it may keep `valid` tokens."""
        start = min(valid, llama.llama_memory_seq_pos_max(self.memory, sequence) + 1)
        llama.llama_memory_seq_rm(self.memory, sequence, start, -1)
        self.decode([(sequence, i, text[i]) for i in range(start, len(text))], outputs)

    def logits(self, row: int = -1) -> np.ndarray:
        return np.ctypeslib.as_array(
            llama.llama_get_logits_ith(self.context, row), (self._vocab_size,)
        )
