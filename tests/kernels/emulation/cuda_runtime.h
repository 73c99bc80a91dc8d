// Enough of CUDA to run the kernels' real source on a CPU, for tests only.
//
// Blocks run one after another, so `__shared__` can be `static`, where AddressSanitizer guards it.
#pragma once

#include <xla/ffi/api/ffi.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <mutex>
#include <source_location>
#include <string>
#include <utility>

#include "fibers.h"

#define __CUDA_ARCH__ 800
#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
inline dim3 blockIdx, blockDim, gridDim;
#define threadIdx dim3(emulation::current, 0, 0)

namespace emulation {

using Place = std::source_location;

// WITHOUT_BARRIER=file:line takes that barrier out, which spares a test a second build.
inline void barrier(Scope scope, Place place) {
  static const char* const removed = std::getenv("WITHOUT_BARRIER");
  if (removed && removed == place.file_name() + (':' + std::to_string(place.line()))) return;
  wait(scope, place.line());
}

}  // namespace emulation

#define HERE emulation::Place place = emulation::Place::current()

inline void __syncthreads(HERE) { emulation::barrier(emulation::Scope::kBlock, place); }
inline void __syncwarp(HERE) { emulation::barrier(emulation::Scope::kWarp, place); }

inline int __syncthreads_count(bool vote, HERE) {
  static int votes;
  const int before = votes;
  emulation::wait(emulation::Scope::kBlock, place.line());
  votes += vote;
  emulation::wait(emulation::Scope::kBlock, place.line());
  return votes - before;
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int flip, HERE) {
  emulation::require(lanes == ~0u && flip < 32, "only whole warps shuffle here");
  static T offered[32];
  offered[emulation::current % 32] = value;
  emulation::wait(emulation::Scope::kWarp, place.line());
  value = offered[emulation::current % 32 ^ flip];
  emulation::wait(emulation::Scope::kWarp, place.line());
  return value;
}

#undef HERE

inline int atomicAdd(int* address, int value) { return std::exchange(*address, *address + value); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline int __popc(unsigned x) { return std::popcount(x); }
#define __expf expf
using std::isfinite, std::isnan, std::max, std::min;

using cudaStream_t = struct EmulatedStream*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline std::mutex device;

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  const std::scoped_lock lock(device);
  const auto [x, y, z] = gridDim = config->gridDim;
  blockDim = config->blockDim;
  if (!x || !y || !z || max(y, z) > 65535 || blockDim.x > 1024 || blockDim.x % 32) {
    return cudaErrorInvalidConfiguration;
  }
  emulation::thread_body = [&] { kernel(arguments...); };
  static bool backwards = false;  // either thread of a race should get to come first
  for (unsigned block = 0; block < x * y * z; ++block) {
    blockIdx = {block % x, block / x % y, block / x / y};
    emulation::run_block(blockDim.x / 32, std::popcount(block) % 2 != backwards);
  }
  backwards = !backwards;
  return cudaSuccess;
}

// The CPU runtime has no stream to hand out.
template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<cudaStream_t>> {
  using Type = cudaStream_t;

  template <class... Ignored>
  static std::optional<Type> Decode(Ignored&&...) {
    return nullptr;
  }
};
