"""EAGLE-3's loss and update, as plain functions, for a head that follows a moving policy."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float32, Int32

from jax_spec import kernels
from jax_spec.drafters.eagle_head import EagleConfig, EagleHead
from jax_spec.kernels.linear import soft_cap
from jax_spec.models import Config, Params
from jax_spec.models.differentiable import Heads, from_heads, to_heads
from jax_spec.models.layer import Attend, HeadNorms
from jax_spec.models.linear import Rows
from jax_spec.pytree import pytree, static
from jax_spec.training.examples import Examples

STEP_DECAY = 0.8  # each further drafting step counts this much of the one before

Steps = list[tuple[Heads, Heads]]  # the keys and values of each drafting step so far


@pytree
class Teacher:
    """The parts of the target that stay frozen."""

    embedding: Array  # [vocab, hidden]
    output: Float32[Array, "draft_vocab hidden"]
    token_ids: Int32[Array, " draft_vocab"]  # ascending
    cap: float = static()

    @classmethod
    def of(
        cls, config: Config, params: Params, token_ids: Int32[Array, " draft_vocab"]
    ) -> "Teacher":
        embedding = jnp.asarray(params["model.embed_tokens.weight"])
        output = jnp.asarray(params.get("lm_head.weight", embedding))[token_ids].astype(jnp.float32)
        return cls(embedding, output, jnp.asarray(token_ids), config.logit_cap)


def _attention(
    config: Config, visible: Bool[Array, "batch length length"], earlier: Steps, layer: int
) -> Attend[Steps]:
    """As in drafting: a query sees step 0 at all positions up to its own, and later steps at its own."""
    (batch, length, _), spec = visible.shape, config.attention(layer)

    def attend(qkv: Rows, head_norms: HeadNorms) -> tuple[Steps, Rows]:
        rotations = config.ropes[0].table(length + len(earlier))[len(earlier) :]
        q, k, v = to_heads(qkv, jnp.tile(rotations, (batch, 1, 1)), head_norms, spec, batch)
        (keys, values), *own = steps = [*earlier, (k, v)]
        q *= spec.scale
        past = jnp.where(visible[:, None, None], jnp.einsum("bhgqd,bhkd->bhgqk", q, keys), -jnp.inf)
        scores = [past, *((q * key[:, :, None]).sum(-1, keepdims=True) for key, _ in own)]
        peak = jax.lax.stop_gradient(
            functools.reduce(jnp.maximum, (s.max(-1, keepdims=True) for s in scores))
        )
        weights = [jnp.exp(score - peak) for score in scores]
        mixed = jnp.einsum("bhgqk,bhkd->bhgqd", weights[0], values)
        mixed += sum(
            weight * value[:, :, None] for weight, (_, value) in zip(weights[1:], own, strict=True)
        )
        return steps, from_heads(mixed / sum(weight.sum(-1, keepdims=True) for weight in weights))

    return attend


def unrolled_logits(
    config: EagleConfig, params: Params, teacher: Teacher, batch: Examples, steps: int
) -> list[Float32[Array, "batch length draft_vocab"]]:
    """Draft `steps` deep from every position at once, on the true tokens.

    Step j at position t predicts token t + 2 + j. The last `steps` positions only supply tokens.
    """
    if config.layers.layers != 1:
        raise ValueError("only heads of one layer can be trained")
    config = replace(config, layers=replace(config.layers, dtype="float32"))
    n, length = len(batch.tokens), batch.tokens.shape[1] - steps
    rows, text = jnp.int32(n * length), batch.text[:, :length]
    attention = functools.partial(
        _attention, config.layers, jnp.tri(length, dtype=bool) & (text[:, :, None] == text[:, None])
    )
    with kernels.definitions():
        head, cache, logits = EagleHead.build(config, params), Steps(), []
        features = (
            batch.hidden[:, :length, :-1]
            .astype(jnp.float32)
            .reshape(n * length, len(config.taps), -1)
        )
        state = head.absorb(tuple(features.swapaxes(0, 1)), rows)
        for step in range(steps):
            embedded = teacher.embedding[batch.tokens[:, 1 + step :][:, :length].ravel()].astype(
                jnp.float32
            )
            cache, state = head.run(embedded, state, rows, cache, attention)
            logits.append(head.own_logits(state, rows).reshape(n, length, -1))
    return logits


def loss(
    config: EagleConfig, params: Params, teacher: Teacher, batch: Examples, steps: int
) -> tuple[Float32[Array, ""], Float32[Array, " steps"]]:
    """Cross-entropy against the target's distribution, and how often each step has its best token."""
    labels = jax.nn.softmax(
        soft_cap(batch.hidden[:, :, -1].astype(jnp.float32) @ teacher.output.T, teacher.cap)
    )
    place = jnp.searchsorted(teacher.token_ids, batch.best)
    draftable = teacher.token_ids[place] == batch.best
    total, accuracies = jnp.float32(0), []
    for step, logits in enumerate(unrolled_logits(config, params, teacher, batch, steps)):
        ahead = slice(None), slice(1 + step, 1 + step + logits.shape[1])
        same_text = batch.text[ahead] == batch.text[:, : logits.shape[1]]
        counted = same_text & draftable[ahead]
        entropy = jax.nn.logsumexp(logits, -1) - (labels[ahead] * logits).sum(-1)
        total += STEP_DECAY**step * jnp.where(counted, entropy, 0).mean()
        right = jnp.take_along_axis(logits, place[ahead][..., None], -1)[..., 0] >= logits.max(-1)
        accuracies.append((counted & right).sum() / same_text.sum())
    return total, jnp.stack(accuracies)


def optimizer(learning_rate: float, updates: int) -> optax.GradientTransformation:
    """Muon for the hidden matrices, which needs fewer examples than Adam, and Adam for the rest."""
    schedule = optax.warmup_cosine_decay_schedule(
        0, learning_rate, updates // 30, updates + 1, learning_rate / 30
    )

    def matrices(params: Params) -> dict[str, Any]:
        hidden = optax.contrib.MuonDimensionNumbers()
        return {
            name: hidden if name.endswith(("proj.weight", "fc.weight")) else None for name in params
        }

    muon = optax.contrib.muon(
        schedule,
        weight_decay=0.05,
        adam_b2=0.95,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=matrices,
    )
    return optax.chain(optax.clip_by_global_norm(1.0), muon)


def update(
    config: EagleConfig,
    transform: optax.GradientTransformation,
    params: Params,
    state: optax.OptState,
    teacher: Teacher,
    batch: Examples,
    steps: int,
) -> tuple[Params, optax.OptState, Float32[Array, ""], Float32[Array, " steps"]]:
    """One optimiser step. Returns the new parameters and state, then what `loss` does."""
    (value, accuracies), gradients = jax.value_and_grad(loss, 1, has_aux=True)(
        config, params, teacher, batch, steps
    )
    changes, state = transform.update(gradients, state, params)
    return optax.apply_updates(params, changes), state, value, accuracies
