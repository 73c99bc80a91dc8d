"""A small GRPO-style loop: generate, reward, take an optimiser step, and update the Engine."""

import jax
import numpy as np
import optax

from jax_spec import Engine, SamplingParams, models

PROMPTS, SAMPLES, LENGTH = [[token] for token in range(8)], 8, 6

sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
config = models.Config.read({"model_type": "llama", "num_hidden_layers": 1, **sizes})
params = models.random_params(config, jax.random.key(0))
engine = Engine(config, params, max_len=16, seed=0)
optimizer = optax.adam(1e-2)
optimizer_state = optimizer.init(params)


def reward(tokens):
    """The task is to count upwards."""
    return (np.diff(tokens) % 8 == 1).mean(-1)


def loss(params, tokens, sampled_log_probs, advantages):
    logits = models.forward(config, params, tokens)[:, :-1]
    log_probs = -optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    return -(jax.numpy.exp(log_probs - sampled_log_probs) * advantages[:, None]).mean()


@jax.jit(donate_argnums=(0, 1))
def train(params, optimizer_state, *batch):
    updates, optimizer_state = optimizer.update(jax.grad(loss)(params, *batch), optimizer_state)
    return optax.apply_updates(params, updates), optimizer_state


means = []
for step in range(41):
    rollouts = engine.generate(PROMPTS, SamplingParams(n=SAMPLES, max_tokens=LENGTH))
    tokens = np.array([out.prompt_token_ids + out.token_ids for out in rollouts])
    rewards = reward(tokens).reshape(len(PROMPTS), SAMPLES)
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)
    log_probs = np.array([out.logprobs for out in rollouts])
    params, optimizer_state = train(params, optimizer_state, tokens, log_probs, advantages.ravel())
    engine.update_weights(params)
    means.append(rewards.mean())
    if step % 5 == 0:
        print(f"step {step:2}: reward {means[-1]:.2f} {'#' * round(40 * means[-1])}")
assert means[-1] > means[0] + 0.4
