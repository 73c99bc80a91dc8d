"""The EAGLE networks, and the checkpoint tensors that they are made of.

At each position a head reads the target's feature there and the token after it. Its output
predicts the token after that, and stands in for the feature when drafting goes deeper.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from jax_spec.models import Config, Decoder, Params, tensors
from jax_spec.models.layer import Attend, Layer, Scale, norm, run_layer
from jax_spec.models.linear import Count, Rows, Weight, embed, linear
from jax_spec.models.tensors import Projection, Scales
from jax_spec.pytree import pytree, static

C = TypeVar("C")


@dataclass(frozen=True, kw_only=True)
class EagleConfig:
    layers: Config
    taps: tuple[int, ...]  # the target's features, as `Model.forward` numbers them
    feature_size: int
    draft_vocab_size: int = 0  # above 0 for EAGLE-3; earlier heads use the target's output layer
    own_embedding: bool = False
    has_fc: bool = True
    fc_bias: bool = False
    norm_before_fc: bool = False  # one norm over all features
    fc_norm: bool = False  # one norm for each
    norm_before_residual: bool = False
    norm_before_head: bool = True
    feed_back_normed: bool = False

    @property
    def third(self) -> bool:
        return self.draft_vocab_size > 0

    def parts(self) -> list[tensors.Parts]:
        """What lies outside the layers, then each layer, under the names of `speculators`."""
        hidden, features = self.layers.hidden_size, len(self.taps) * self.feature_size
        optional: dict[str, tuple[bool, Projection | Scales]] = {
            "fc": (
                self.has_fc,
                Projection({"fc": hidden}, features + hidden * (not self.third), self.fc_bias),
            ),
            "embedding": (
                self.own_embedding,
                Projection({"embed_tokens": self.layers.vocab_size}, hidden),
            ),
            "output": (self.third, Projection({"lm_head": self.draft_vocab_size}, hidden)),
            "final_norm": (self.third, Scales(("norm",), hidden)),
            "hidden_norm": (self.third, Scales(("layers.0.hidden_norm",), hidden)),
            "input_norm": (self.norm_before_fc, Scales(("input_norm",), features)),
            "fc_norms": (
                self.fc_norm,
                Scales(tuple(f"fc_norm.{i}" for i in range(len(self.taps))), self.feature_size),
            ),
        }
        first = tensors.layer_parts(self.layers, "layers.0", 2 * hidden if self.third else None)
        if not self.third:
            del first["attention_norm"]
        others = (
            tensors.layer_parts(self.layers, f"layers.{i}") for i in range(1, self.layers.layers)
        )
        return [
            {field: part for field, (present, part) in optional.items() if present},
            first,
            *others,
        ]


@pytree
class EagleHead:
    config: EagleConfig = static()
    layers: tuple[Layer, ...]
    fc: Weight | None = None
    embedding: Weight | None = None
    output: Weight | None = None
    final_norm: Scale | None = None
    hidden_norm: Scale | None = None
    input_norm: Scale | None = None
    fc_norms: Float32[Array, "taps size"] | None = None

    @classmethod
    def build(
        cls, config: EagleConfig, params: Params, finish: Callable[[Any], Any] = dict
    ) -> "EagleHead":
        groups = config.parts()
        tensors.check_params(tensors.all_shapes(groups), params)
        outer, *layers = (
            tensors.assemble(parts, params, config.layers.dtype, finish) for parts in groups
        )
        return cls(config, tuple(Layer(**fields) for fields in layers), **outer)

    def embed(self, target: Decoder, tokens: Int32[Array, " rows"], live: Count) -> Rows:
        if self.embedding:
            return embed(self.embedding, tokens, live)
        return target.embed(tokens, live, scaled=False)

    def absorb(self, features: tuple[Rows, ...], live: Count) -> Rows:
        """The target's features, in the form of the head's own output."""
        config = self.config.layers
        if self.fc_norms is not None:
            scales = self.fc_norms.reshape(len(features), -1)
            features = tuple(
                norm(config, scale, x, live) for scale, x in zip(scales, features, strict=True)
            )
        joined = norm(config, self.input_norm, jnp.concatenate(features, -1), live)
        return linear(self.fc, joined, live) if self.fc and self.config.third else joined

    def run(
        self,
        embedded: Rows,
        state: Rows,
        live: Count,
        cache: C,
        attention: Callable[[C, int], Attend[C]],
    ) -> tuple[C, Rows]:
        """One step for each row. `attention(cache, layer)` is that layer's way to attend."""
        config, first = self.config.layers, self.layers[0]
        if self.config.third:
            normed = norm(config, self.hidden_norm, state, live)
            x = normed if self.config.norm_before_residual else state
            inputs = jnp.concatenate(
                [norm(config, first.attention_norm, embedded, live), normed], -1
            )
        else:
            x = inputs = linear(self.fc, jnp.concatenate([embedded, state], -1), live)  # type: ignore[arg-type]
        for i, layer in enumerate(self.layers):
            cache, x, _ = run_layer(
                config, layer, x, live, attention(cache, i), None if i else inputs
            )
        return cache, norm(
            config, self.final_norm if self.config.feed_back_normed else None, x, live
        )

    def logits(self, target: Decoder, state: Rows, live: Count) -> Rows:
        if self.output is None:
            return target.unembed(state, live)
        unnormed = self.config.norm_before_head and not self.config.feed_back_normed
        return linear(
            self.output,
            norm(self.config.layers, self.final_norm if unnormed else None, state, live),
            live,
        )
