// The threads that run one bookkeeping body together: a CUDA grid, or a single CPU thread.
#pragma once

#include "common/array.h"

namespace jax_spec {

struct Team {
  int64_t rank = 0, size = 1;
  int64_t* board = nullptr;  // one cell per member of a block, in shared memory

  struct Sums {
    int64_t before, total;
  };

  // Adds up `value` over the members of lower rank, and over all. The team must be one block.
  JAX_SPEC_SHARED Sums scan(int64_t value) const {
#ifdef __CUDA_ARCH__
    Sums sums{0, 0};
    board[rank] = value;
    __syncthreads();
    for (int64_t member = 0; member < size; ++member) {
      if (member == rank) sums.before = sums.total;
      sums.total += board[member];
    }
    __syncthreads();  // the next scan overwrites the board
    return sums;
#else
    return {0, value};
#endif
  }
};

}  // namespace jax_spec
