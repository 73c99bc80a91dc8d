// Enough of CUDA to run the kernels' real source on a CPU, for tests only.
//
// Blocks run one after another, and each thread of a block is a real thread. So `__shared__` can be
// `static`, and AddressSanitizer sees every access.
#pragma once

#include <xla/ffi/api/ffi.h>

#include <barrier>
#include <thread>
#include <vector>

#define __CUDA_ARCH__ 800
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

struct dim3 {
  unsigned x = 1;
  dim3() = default;
  dim3(unsigned x) : x(x) {}
};
inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;
inline thread_local std::barrier<>* block_barrier;

inline void __syncthreads() { block_barrier->arrive_and_wait(); }

using cudaStream_t = struct EmulatedStream*;
enum cudaError_t { cudaSuccess };
inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

template <class... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Parameters... arguments) {
  std::barrier<> barrier(config->blockDim.x);
  std::vector<std::jthread> threads;
  for (unsigned thread = 0; thread < config->blockDim.x; ++thread) {
    threads.emplace_back([&, thread] {
      threadIdx = thread, blockDim = config->blockDim, gridDim = config->gridDim;
      block_barrier = &barrier;
      for (blockIdx = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        kernel(arguments...);
        barrier.arrive_and_wait();
      }
    });
  }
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
