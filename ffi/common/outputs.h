// The decode layer's output copies. The definitions are in jax_spec/kernels/outputs.py.
#pragma once

#include "common/team.h"

namespace jax_spec {

JAX_SPEC_SHARED void copy_next_step_ids(Team team, In<int32_t, 2> ids, In<int32_t, 1> lengths,
                                        In<int32_t, 1> slots, In<int32_t, 1> num_new,
                                        In<int32_t, 0> /*max_new*/, Out<int32_t, 2> tokens) {
  const int64_t max_new = tokens.shape[1];
  for (int64_t cell = team.rank; cell < slots.shape[0] * max_new; cell += team.size) {
    const int64_t row = cell / max_new, t = cell % max_new, slot = slots(row);
    tokens(row, t) = -1;
    if (!within(slot, ids.shape[0]) || t >= num_new(row)) continue;
    const int64_t position = int64_t{lengths(slot)} - num_new(row) + t;
    if (within(position, ids.shape[1])) tokens(row, t) = ids(slot, position);
  }
}

JAX_SPEC_SHARED void transpose_log_probs(Team team, In<float, 2> /*log_probs*/, In<float, 2> tiled,
                                         In<int32_t, 1> lengths, In<int32_t, 1> slots,
                                         In<int32_t, 1> num_new, Out<float, 2> log_probs) {
  const int64_t max_len = log_probs.shape[1];
  for (int64_t row = 0; row < slots.shape[0]; ++row) {
    const int64_t slot = slots(row);
    if (!within(slot, log_probs.shape[0])) continue;
    const int64_t begin = clip(int64_t{lengths(slot)} - num_new(row), 0, max_len);
    const int64_t end = clip(lengths(slot), 0, max_len);
    // Each row starts at another member, so that many short rows still spread over the team.
    for (int64_t j = begin + (team.rank + row) % team.size; j < end; j += team.size) {
      log_probs(slot, j) = tiled(j, slot);
    }
  }
}

}  // namespace jax_spec
