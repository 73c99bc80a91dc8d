"""EAGLE-3's loss and update, as plain functions, for a head that follows a moving policy."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float32, Int32

from jax_spec import kernels
from jax_spec.drafters.eagle_head import EagleConfig, EagleHead
from jax_spec.kernels.linear import soft_cap
from jax_spec.models import Config, Params
from jax_spec.models.differentiable import Heads, from_heads, to_heads
from jax_spec.models.layer import Attend, HeadNorms, norm
from jax_spec.models.linear import Rows
from jax_spec.pytree import pytree, static
from jax_spec.training.examples import Examples

STEP_DECAY = 0.8  # each further drafting step counts this much of the one before
DISTANCE_WEIGHT = 3.0
CONTENDERS = 2560

Steps = list[tuple[Heads, Heads]]  # the keys and values of each drafting step so far


@pytree
class Teacher:
    """The parts of the target that stay frozen. The head shares its output layer."""

    embedding: Array  # [vocab, hidden]
    output: Float32[Array, "draft_vocab hidden"]
    token_ids: Int32[Array, " draft_vocab"]  # ascending
    final_norm: Float32[Array, " hidden"]
    cap: float = static()

    @classmethod
    def of(
        cls, config: Config, params: Params, token_ids: Int32[Array, " draft_vocab"]
    ) -> "Teacher":
        """From the target's weights, and the ascending ids of the tokens that the head drafts."""
        embedding = jnp.asarray(params["model.embed_tokens.weight"])
        output = jnp.asarray(params.get("lm_head.weight", embedding))[token_ids].astype(jnp.float32)
        output *= config.logit_scale
        scale = jnp.asarray(params["model.norm.weight"], jnp.float32) + config.sandwich_norms
        return cls(embedding, output, jnp.asarray(token_ids), scale, config.logit_cap)


def _attention(
    config: Config, visible: Bool[Array, "batch length length"], earlier: Steps, layer: int
) -> Attend[Steps]:
    """As in drafting: a query sees step 0 up to its position, and later steps at it alone."""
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


def unroll(
    config: EagleConfig, params: Params, teacher: Teacher, batch: Examples, steps: int
) -> list[Float32[Array, "batch length hidden"]]:
    """Draft `steps` deep from every position at once, on the true tokens.

    Step j at position t gives the state from which `teacher.output` predicts token t + 2 + j. The
    last `steps` positions only supply tokens.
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
        head = EagleHead.build(config, {**params, "lm_head.weight": teacher.output})
        cache, outputs = Steps(), []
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
            outputs.append(norm(config.layers, head.final_norm, state, rows).reshape(n, length, -1))
    return outputs


def _contenders(teacher: Teacher, batch: Examples) -> Int32[Array, " columns"]:
    """The output rows in one batch's softmax: its own tokens, then a draw of common ones."""
    ids = teacher.token_ids
    own = jnp.zeros(len(teacher.embedding)).at[jnp.stack([batch.tokens, batch.best])].set(100)
    noise = jax.random.gumbel(jax.random.key(batch.tokens.sum()), ids.shape)
    # Tokenizers give low ids to common pieces.
    return jnp.sort(
        jax.lax.top_k(own[ids] - 2 * jnp.log1p(ids) + noise, min(len(ids), CONTENDERS))[1]
    )


def loss(
    config: EagleConfig, params: Params, teacher: Teacher, batch: Examples, steps: int
) -> tuple[Float32[Array, ""], Float32[Array, " steps"]]:
    """The loss, and how often each step prefers the target's best token among the contenders.

    Cross-entropy against the target's distribution covers a few thousand tokens. The distance to
    the target's own last state covers the rest, and gives much more to learn from per example.
    """
    columns, states = _contenders(teacher, batch), batch.hidden[:, :, -1].astype(jnp.float32)
    output, ids = teacher.output[columns], teacher.token_ids[columns]
    labels = jax.nn.softmax(soft_cap(states @ output.T, teacher.cap))
    place, spread = jnp.searchsorted(ids, batch.best), states.var((0, 1)).sum()
    total, accuracies = jnp.float32(0), []
    for step, predicted in enumerate(unroll(config, params, teacher, batch, steps)):
        logits, length = predicted @ output.T, predicted.shape[1]
        ahead = slice(None), slice(1 + step, 1 + step + length)
        same_text = batch.text[ahead] == batch.text[:, :length]
        counted = same_text & (ids[place] == batch.best)[ahead]
        entropy = jax.nn.logsumexp(logits, -1) - (labels[ahead] * logits).sum(-1)
        distance = ((predicted - states[ahead]) ** 2).sum(-1) / spread
        total += (
            STEP_DECAY**step * (counted * entropy + DISTANCE_WEIGHT * same_text * distance).mean()
        )
        right = jnp.take_along_axis(logits, place[ahead][..., None], -1)[..., 0] >= logits.max(-1)
        accuracies.append((counted & right).sum() / same_text.sum())
    return total, jnp.stack(accuracies)


def optimizer(learning_rate: float, updates: int) -> optax.GradientTransformation:
    """Muon for the matrices, which needs fewer examples than Adam, and Adam for the rest."""
    schedule = optax.warmup_cosine_decay_schedule(
        0, learning_rate, updates // 30, updates + 1, learning_rate / 30
    )

    muon = optax.contrib.muon(schedule, weight_decay=0.1, adam_b2=0.95, consistent_rms=0.2)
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
