"""How far the differentiable forward pass is from the Engine's log-probs.

python -m benchmarks.trainer_gap --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import jax
import numpy as np
import typer

from jax_spec import Engine, SamplingParams, models


def main(model: str = typer.Option(...)) -> None:
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    for dtype in "bfloat16", "float32":
        engine = Engine.from_pretrained(model, dtype=dtype, draft=None)
        done = engine.generate([chat], SamplingParams(n=4, seed=0, max_tokens=64, ignore_eos=True))
        tokens = np.array([out.prompt_token_ids + out.token_ids for out in done])
        logits = jax.jit(models.forward, static_argnums=0)(engine.config, engine.params, tokens)
        log_probs = np.take_along_axis(
            jax.nn.log_softmax(logits[:, -65:-1]), tokens[:, -64:, None], 2
        )
        gaps = np.abs(log_probs[..., 0] - np.array([out.logprobs for out in done]))
        print(f"{dtype}: mean {gaps.mean():.1e}, largest {gaps.max():.1e}, over {gaps.size} tokens")


if __name__ == "__main__":
    typer.run(main)
