"""The decode layer's output copies. Both act on the last `num_new` tokens of the named slots."""

import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from jax_spec.kernels.native import kernel
from jax_spec.pytree import pick, put, take


@kernel()
def copy_next_step_ids(
    ids: Int32[Array, "slots max_len"],
    lengths: Int32[Array, " slots"],
    slots: Int32[Array, " n"],
    num_new: Int32[Array, " n"],
    *,
    max_new: int,
) -> Int32[Array, "n max_new"]:
    """Each row's new tokens, padded with -1."""
    step = jnp.arange(max_new)
    positions = (take(lengths, slots) - num_new)[:, None] + step
    real = (step < num_new[:, None]) & (positions >= 0) & (positions < ids.shape[1])
    real &= ((slots >= 0) & (slots < len(ids)))[:, None]
    return jnp.where(real, pick(take(ids, slots), positions), -1)


@kernel(in_place=1)
def transpose_log_probs(
    log_probs: Float32[Array, "slots max_len"],
    tiled: Float32[Array, "max_len slots"],
    lengths: Int32[Array, " slots"],
    slots: Int32[Array, " n"],
    num_new: Int32[Array, " n"],
) -> Float32[Array, "slots max_len"]:
    """Copy the new log-probs from the position-major working layout to the slot-major output."""
    ends, positions = take(lengths, slots)[:, None], jnp.arange(len(tiled))
    new = (positions >= ends - num_new[:, None]) & (positions < ends)
    return put(log_probs, slots, jnp.where(new, take(tiled.T, slots), take(log_probs, slots)))
