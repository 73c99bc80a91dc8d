// Warp matrix functions, for 16 x 16 x 16 products with f32 sums.
//
// CUDA leaves open which lane holds which element, so the choice here is like no real card's: a
// lane holds alternate columns of one row of the sums, and its own copy of their factors.
#pragma once

#include "cuda_runtime.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int M, int N, int K, class T, class Layout = void>
  requires(M == 16 && N == 16 && K == 16)
struct fragment {
  static constexpr bool kA = std::is_same_v<Use, matrix_a>, kB = std::is_same_v<Use, matrix_b>;
  static constexpr int num_elements = kA ? 16 : kB ? 128 : 8;
  float x[num_elements];

  // Calls `visit(index in x, offset in memory)` for each element of this lane.
  static void locate(const T* matrix, unsigned stride, bool by_rows, auto visit) {
    emulation::require(uintptr_t(matrix) % 32 == 0 && stride * sizeof(T) % 32 == 0,
                       "the rows of a matrix must be aligned to 32 bytes");
    ++emulation::fibers[emulation::current].stop.matrix_operations;
    const int lane = emulation::current % 32;
    for (int i = 0; i < num_elements; ++i) {
      const int row = kB ? i / 8 : 15 - lane / 2, column = kA ? i : i % 8 * 2 + lane % 2;
      visit(i, by_rows ? row * stride + column : column * stride + row);
    }
  }
};

using Sums = fragment<accumulator, 16, 16, 16, float>;

template <class Use, class T, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Layout>& to, const T* matrix, unsigned stride,
                      layout_t layout = layout_t(std::is_same_v<Layout, col_major>)) {
  to.locate(matrix, stride, layout == mem_row_major,
            [&](int i, int offset) { to.x[i] = float(matrix[offset]); });
}

inline void store_matrix_sync(float* matrix, const Sums& from, unsigned stride, layout_t layout) {
  from.locate(matrix, stride, layout == mem_row_major,
              [&](int i, int offset) { matrix[offset] = from.x[i]; });
}

inline void fill_fragment(Sums& sums, float value) { std::fill_n(sums.x, 8, value); }

[[gnu::no_sanitize("address", "undefined")]]  // registers only
void mma_sync(Sums& result, const auto& a, const auto& b, const Sums& sums) {
  ++emulation::fibers[emulation::current].stop.matrix_operations;
  for (int i = 0; i < 8; ++i) {
    float sum = sums.x[i];
    for (int k = 0; k < 16; ++k) sum += a.x[k] * b.x[8 * k + i];
    result.x[i] = sum;
  }
}

}  // namespace nvcuda::wmma
