// Moves accepted paths to the front of their trees. The definition is in jax_spec/kernels/cache.py.
#pragma once

#include "common/team.h"

namespace jax_spec {

template <class Element>
JAX_SPEC_SHARED void compact_elements(Team team, Out<Element, 5> pages, In<int32_t, 2> tables,
                                      In<int32_t, 1> base, In<int32_t, 2> path) {
  const auto [layers, blocks, strips, block_size, width] = pages.shape;
#ifdef __CUDA_ARCH__
  const int64_t sharers = width;  // members that share a strip, so that their accesses coalesce
#else
  constexpr int64_t sharers = 1;
#endif
  for (int64_t seq = 0; seq < path.shape[0]; ++seq) {
    auto block_of = [&, size = block_size](int64_t row) -> int64_t {
      return within(row, tables.shape[1] * size) ? tables(seq, row / size) : -1;
    };
    // A path ascends, so no move overwrites a later source, as long as each member keeps its
    // strips.
    for (int64_t depth = 0; depth < path.shape[1]; ++depth) {
      if (path(seq, depth) <= depth) continue;
      const int64_t from = int64_t{base(seq)} + path(seq, depth), to = base(seq) + depth;
      const int64_t from_block = block_of(from), to_block = block_of(to);
      if (!within(from_block, blocks) || !within(to_block, blocks)) continue;
      for (int64_t item = team.rank; item < layers * strips * sharers; item += team.size) {
        const int64_t layer = item / sharers / strips, strip = item / sharers % strips;
        const Element* source = pages.at(layer, from_block, strip, from % block_size);
        Element* target = pages.at(layer, to_block, strip, to % block_size);
        for (int64_t i = item % sharers; i < width; i += sharers) target[i] = source[i];
      }
    }
  }
}

JAX_SPEC_SHARED void compact_cache(Team team, In<void, 5> /*pages*/, In<int32_t, 2> tables,
                                   In<int32_t, 1> base, In<int32_t, 2> path, Out<void, 5> pages) {
  if (pages.dtype == Dtype::kF32) {
    compact_elements(team, pages.as<uint32_t>(), tables, base, path);
  } else {
    compact_elements(team, pages.as<uint16_t>(), tables, base, path);
  }
}

}  // namespace jax_spec
