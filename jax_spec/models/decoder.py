"""The one decoder, on the paged cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32

from jax_spec import balance, kernels
from jax_spec.kernels.pages import on_huge_pages
from jax_spec.models import tensors
from jax_spec.models.config import Config
from jax_spec.models.interface import Model, Output
from jax_spec.models.layer import Chosen, Layer, Scale, norm, run_layer
from jax_spec.models.linear import Count, Dense, Rows, Weight, embed, linear, outputs_of
from jax_spec.pytree import pytree, static, take
from jax_spec.ragged import AttentionSpec, Batch, KVCache, Layout, Plan


def for_inference(
    fields: dict[str, Any], pack: Callable[[Dense], Weight] = Dense.fastest
) -> dict[str, Any]:
    """The weights as this platform multiplies fastest: on a CPU, packed and on huge pages."""
    if not kernels.on_cpu_path():
        return jax.tree.map(jnp.array, fields)
    return on_huge_pages(
        {name: pack(x) if isinstance(x, Dense) else x for name, x in fields.items()}
    )


for_drafting = functools.partial(for_inference, pack=Dense.quantized)


@functools.partial(jax.jit, static_argnames=("config", "spec"))  # traced once for all alike layers
def paged_layer(
    config: Config,
    spec: AttentionSpec,
    layer: Layer,
    cache: KVCache,
    plan: Plan,
    index: Array,
    rotations: Array,
    x: Rows,
    live: Count,
) -> tuple[KVCache, Rows, Chosen]:
    def attend(qkv: Rows, head_norms: Array | None) -> tuple[KVCache, Rows]:
        return cache.attend(plan, index, qkv, rotations, head_norms, spec)

    return run_layer(config, layer, x, live, attend, turn=plan.batch.positions.sum())


@pytree
class Decoder(Model):
    """A transformer of any family that `Config` describes."""

    config: Config = static()
    layers: tuple[Layer, ...]
    rotations: tuple[Float32[Array, "positions 2 half"], ...]
    embedding: Weight
    final_norm: Scale
    head: Weight | None = None  # None when it is the embedding

    @classmethod
    def build(
        cls,
        config: Config,
        params: tensors.Params,
        max_len: int | None = None,
        finish: Callable[[Any], Any] = for_inference,
    ) -> "Decoder":
        """Cast, fuse and pack one layer at a time, into arrays that share nothing with `params`."""
        groups = tensors.decoder_parts(config)
        tensors.check_params(tensors.all_shapes(groups), params)
        outer, *layers = (tensors.assemble(parts, params, config.dtype, finish) for parts in groups)
        rotations = tuple(
            jnp.asarray(rope.table(max_len or config.max_positions)) for rope in config.ropes
        )
        return cls(config, tuple(Layer(**fields) for fields in layers), rotations, **outer)

    @property
    def output(self) -> Weight:
        """The projection to logits."""
        return self.head or self.embedding

    def params(self) -> dict[str, Array]:
        """A copy of the weights, under the checkpoint's names and in its shapes."""
        groups = zip(tensors.decoder_parts(self.config), (self, *self.layers), strict=True)
        return {
            name: x
            for parts, owner in groups
            for name, x in tensors.export(parts, vars(owner), self.config.dtype).items()
        }

    def embed(self, tokens: Int32[Array, " rows"], live: Count, scaled: bool = True) -> Rows:
        """[rows] tokens to [rows, hidden], of which the first `live` are specified."""
        scale, axis = self.config.embedding_scale if scaled else 1.0, self.config.tensor_axis
        if self.config.sandwich_norms:  # Gemma was trained with the scale rounded
            scale = float(np.asarray(scale, jnp.dtype(self.config.dtype)))
        if axis is None:
            return embed(self.embedding, tokens, live, scale)
        owner, row = jnp.divmod(tokens, outputs_of(self.embedding))
        mine = (owner == lax.axis_index(axis))[:, None]
        return lax.psum(jnp.where(mine, embed(self.embedding, row, live, scale), 0), axis)

    def unembed(self, normed: Rows, live: Count) -> Rows:
        """[rows, hidden] to [rows, vocab], of which the first `live` are specified."""
        config = self.config
        logits = linear(self.output, normed, live, scale=config.logit_scale, cap=config.logit_cap)
        if config.tensor_axis is None:
            return logits
        whole = lax.all_gather(logits, config.tensor_axis, axis=1, tiled=True)
        return whole[:, : config.vocab_size]

    def init_cache(self, layout: Layout) -> KVCache:
        config = self.config
        return KVCache.init(
            config.layers, layout.blocks, config.kv_heads, config.head_size, config.dtype
        )

    def forward(
        self, cache: KVCache, batch: Batch, taps: tuple[int, ...] = ()
    ) -> tuple[KVCache, Output]:
        config, plan, live = self.config, Plan.of(batch), batch.live_rows
        rotations = take(self.rotations, batch.positions)
        stream, counts = [self.embed(batch.tokens, live)], []
        for i, layer in enumerate(self.layers):
            spec, rotation = config.attention(i), rotations[config.rope_index(i)]
            cache, x, chosen = paged_layer(
                config, spec, layer, cache, plan, np.int32(i), rotation, stream[-1], live
            )
            stream.append(x)
            if chosen is not None:
                counts.append(balance.count(chosen, config.experts))
        wanted = norm(config, self.final_norm, stream[-1], batch.live_logits, rows=batch.logit_rows)
        stream[-1] = norm(config, self.final_norm, stream[-1], live)
        hidden = tuple(stream[tap] for tap in taps)
        logits = self.unembed(wanted, batch.live_logits)
        return cache, Output(
            logits, hidden, jnp.stack(counts) if counts else None, plan.atoms.overflow
        )

    def commit(self, cache: KVCache, batch: Batch, path: Int32[Array, "n depth"]) -> KVCache:
        return cache.compact(batch.sequences.tables, batch.sequences.roots, path)
