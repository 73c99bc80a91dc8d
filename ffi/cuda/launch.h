// What every CUDA kernel starts from.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cfloat>
#include <cmath>
#include <stdexcept>

#include "common/array.h"

#define DEVICE __device__ __forceinline__
#define PRAGMA(words) _Pragma(#words)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(trips) PRAGMA(unroll trips)  // where more would spill registers

namespace jax_spec {

using Ints = In<int32_t, 1>;
using Floats = In<float, 1>;

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0u;

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, int threads, cudaStream_t stream,
            Arguments... arguments) {
  if (grid.x == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = dim3(threads);
  config.stream = stream;
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

}  // namespace jax_spec
