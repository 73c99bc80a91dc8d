// The bits behind the sampling noise. The definition is in jax_spec/kernels/noise.py.
#pragma once

#include "common/array.h"

namespace jax_spec {

// Replaces token ids by their hashes under a position's key. `Bits` is uint32_t or a vector of
// them, and goes by reference because instruction sets differ in how they pass vectors.
template <class Bits>
JAX_SPEC_SHARED void hash_tokens(Bits& x, const uint32_t* key) {
  auto scramble = [&x] {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    x ^= x >> 16;
  };
  x += key[0];
  scramble();
  x ^= key[1];
  scramble();
}

}  // namespace jax_spec
