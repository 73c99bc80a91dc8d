"""Tree speculation for a Flax NNX transformer, inside its own jitted loop."""

import jax
import jax.numpy as jnp
from flax import nnx

from jax_spec import SamplingParams, decode, speculate
from jax_spec.checks import check_model
from jax_spec.drafters import Lookup, NoDraft
from jax_spec.models import DenseModel

VOCAB, WIDTH, HEADS, LAYERS, MAX_LEN = 16, 32, 2, 2, 64


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.LinearGeneral(WIDTH, (3, HEADS, WIDTH // HEADS), rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x, mask, cache, write_index):
        qkv = self.qkv(self.norm(x))
        write = jax.vmap(lambda old, new, at: jax.lax.dynamic_update_slice_in_dim(old, new, at, 0))
        cache = write(cache, qkv[:, :, 1:], write_index)
        mixed = jax.nn.dot_product_attention(
            qkv[:, :, 0], cache[:, :, 0], cache[:, :, 1], mask=mask[:, None]
        )
        return x + nnx.gelu(self.out(mixed.reshape(x.shape))), cache


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.tokens = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(MAX_LEN, WIDTH, rngs=rngs)
        self.blocks = nnx.List(Block(rngs) for _ in range(LAYERS))
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def __call__(self, tokens, positions, mask, caches, write_index):
        x, written = self.tokens(tokens) + self.positions(positions), []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = block(x, mask, cache, write_index)
            written.append(cache)
        return self.head(x), written


def make_cache(slots, length):
    return [jnp.zeros((slots, length, 2, HEADS, WIDTH // HEADS)) for _ in range(LAYERS)]


# The glue.
graph, params = nnx.split(Transformer(nnx.Rngs(0)))
model = DenseModel(params, lambda params, *inputs: nnx.merge(graph, params)(*inputs), make_cache)
check_model(model, VOCAB)

limits = decode.Limits(vocab_size=VOCAB, max_len=MAX_LEN)
prompts = [[1, 2, 3], [4] * 20, [5, 6], [7, 8, 9, 7, 8]]
settings = [SamplingParams(temperature=t, seed=0, max_tokens=40) for t in (0, 0.1, 0.3, 1)]
requests = decode.prepare(limits, prompts, settings)


@jax.jit
def generate(model, drafter, requests):
    text = decode.setup(decode.init(4, limits), jnp.arange(4), requests)
    state = speculate.init(model, drafter, text, tree_size=8)
    state, info = jax.lax.scan(lambda s, _: speculate.step(model, drafter, s), state, length=48)
    return state.decode.ids, (info.emitted.count > 0).sum(0)


tokens, steps = generate(model, Lookup(), requests)
print("steps for 40 tokens each:", steps)
assert (tokens == generate(model, NoDraft(), requests)[0]).all()
assert steps.min() < steps.max() < 40
