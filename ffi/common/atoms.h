// Cuts a ragged batch into attention atoms. The definition is in jax_spec/kernels/atoms.py.
#pragma once

#include "common/team.h"

namespace jax_spec {

using AtomField = Out<int32_t, 1>;

JAX_SPEC_SHARED void build_atoms(Team team, In<int32_t, 1> n_tokens, In<int32_t, 1> seen_tokens,
                                 In<int32_t, 0> q_block, In<int32_t, 0> kv_block,
                                 In<int32_t, 0> /*max_atoms*/, AtomField seq, AtomField q_start,
                                 AtomField q_len, AtomField kv_blocks, AtomField total_extent,
                                 AtomField global_q, Out<int32_t, 0> count, Out<bool, 0> overflow) {
  const int64_t sequences = n_tokens.shape[0], capacity = seq.shape[0];
  const int64_t first = sequences * team.rank / team.size;
  const int64_t last = sequences * (team.rank + 1) / team.size;

  int64_t my_tokens = 0, my_atoms = 0;
  for (int64_t i = first; i < last; ++i) {
    const int64_t n = clip(n_tokens(i), 0, INT32_MAX);
    my_tokens += n;
    my_atoms += ceil_div(n, q_block());
  }
  int64_t row = team.scan(my_tokens).before;
  auto [atom, needed] = team.scan(my_atoms);

  for (int64_t i = first; i < last; ++i) {
    for (int64_t done = 0; done < n_tokens(i) && atom < capacity; done += q_block(), ++atom) {
      const int64_t rows = clip(n_tokens(i) - done, 0, q_block());
      const int64_t position = seen_tokens(i) + done;
      seq(atom) = i;
      q_start(atom) = row;
      q_len(atom) = rows;
      kv_blocks(atom) = ceil_div(position + rows, kv_block());
      total_extent(atom) = position + rows;
      global_q(atom) = position;
      row += rows;
    }
  }
  for (int64_t k = needed + team.rank; k < capacity; k += team.size) {
    seq(k) = q_start(k) = q_len(k) = kv_blocks(k) = total_extent(k) = global_q(k) = 0;
  }
  if (team.rank == 0) {
    count() = clip(needed, 0, capacity);
    overflow() = needed > capacity;
  }
}

}  // namespace jax_spec
