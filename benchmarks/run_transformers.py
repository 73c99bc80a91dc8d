"""transformers' `generate`, timed through a streamer."""

import torch
import transformers
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.generation import BaseStreamer

from benchmarks import machine
from benchmarks.timing import Emit, System, Workload


class TokenStreamer(BaseStreamer):
    def __init__(self, emit: Emit) -> None:
        self.emit = emit
        self.steps = 0

    def put(self, value: torch.Tensor) -> None:
        if self.steps:  # The first call echoes the prompt.
            self.emit(value.tolist(), self.steps)
        self.steps += 1

    def end(self) -> None:
        pass


def load(workload: Workload) -> System:
    torch.set_num_threads(machine.threads())
    transformers.logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(workload.folder, dtype=torch.bfloat16)
    # Replaced whole, because a checkpoint's own settings may sample or penalise.
    model.generation_config = GenerationConfig(
        do_sample=False,
        max_new_tokens=workload.max_tokens,
        eos_token_id=workload.end_ids,
        pad_token_id=workload.end_ids[0],
    )

    @torch.inference_mode()
    def generate(prompt: list[int], emit: Emit) -> None:
        ids = torch.tensor([prompt])
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=TokenStreamer(emit))

    versions = f"transformers {transformers.__version__}, torch {torch.__version__}"
    return System(generate, versions)
