// The arrays that kernels see: a pointer and a row-major shape, with no trace of XLA.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JAX_SPEC_SHARED __host__ __device__ inline
#else
#define JAX_SPEC_SHARED inline
#endif

namespace jax_spec {

enum class Dtype { kF32, kF16, kBF16, kI8, kU32, kOther };

// `T` is void where a kernel takes several dtypes. An operand that was None is empty.
template <class T, int Rank>
struct Array {
  T* data = nullptr;
  int64_t shape[Rank ? Rank : 1] = {};
  Dtype dtype = Dtype::kOther;

  // The first element of the sub-array that these leading indices select.
  template <class... Index>
  JAX_SPEC_SHARED T* at(Index... index) const {
    int64_t offset = 0;
    int axis = 0;
    ((offset = offset * shape[axis++] + index), ...);
    while (axis < Rank) offset *= shape[axis++];
    return data + offset;
  }

  template <class... Index>
  JAX_SPEC_SHARED auto& operator()(Index... index) const {
    static_assert(sizeof...(Index) == Rank);
    return *at(index...);
  }

  template <class U>
  JAX_SPEC_SHARED Array<U, Rank> as() const {
    Array<U, Rank> typed{static_cast<U*>(data), {}, dtype};
    for (int axis = 0; axis < Rank; ++axis) typed.shape[axis] = shape[axis];
    return typed;
  }

  JAX_SPEC_SHARED explicit operator bool() const { return data != nullptr; }
};

template <class T, int Rank>
using In = Array<const T, Rank>;

// A result. One that is updated in place follows the operand that it aliases.
template <class T, int Rank>
using Out = Array<T, Rank>;

JAX_SPEC_SHARED int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
JAX_SPEC_SHARED int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
JAX_SPEC_SHARED bool within(int64_t index, int64_t size) { return 0 <= index && index < size; }
JAX_SPEC_SHARED int64_t clip(int64_t x, int64_t low, int64_t high) {
  return x < low ? low : x > high ? high : x;
}

}  // namespace jax_spec
