// The CUDA handlers. They allocate nothing and never synchronise, so CUDA graphs can capture them.
#include <cuda_runtime.h>

#include "common/atoms.h"
#include "common/binding.h"
#include "common/compact.h"
#include "common/outputs.h"

namespace jax_spec {
namespace {

constexpr int kBlockThreads = 128;

template <auto body, class... Parameters>
__global__ void __launch_bounds__(kBlockThreads) run_as_team(Parameters... parameters) {
  __shared__ int64_t board[kBlockThreads];
  body(Team{blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x, board}, parameters...);
}

template <auto body, class... Parameters>
void launch(void (*)(Team, Parameters...), int blocks, cudaStream_t stream, Call call) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(kBlockThreads);
  config.stream = stream;
  const cudaError_t error = std::apply(
      [&](Parameters... parameters) {
        return cudaLaunchKernelEx(&config, run_as_team<body, Parameters...>, parameters...);
      },
      call.parameters<Parameters...>());
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// The grid is fixed and the body strides over its work, so a captured launch fits any lengths.
template <auto body, int kBlocks>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  auto run = [](cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results) {
    return report_errors([&] { launch<body>(body, kBlocks, stream, {operands, results}); });
  };
  static auto* bound = ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<cudaStream_t>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .To(run, {ffi::Traits::kCmdBufferCompatible})
                           .release();
  return bound->Call(frame);
}

pybind11::dict handlers() {
  pybind11::dict table;
  table["build_atoms"] = capsule(handler<build_atoms, 1>);
  table["compact_cache"] = capsule(handler<compact_cache, 64>);
  table["copy_next_step_ids"] = capsule(handler<copy_next_step_ids, 4>);
  table["transpose_log_probs"] = capsule(handler<transpose_log_probs, 4>);
  return table;
}

}  // namespace
}  // namespace jax_spec

PYBIND11_MODULE(_cuda, module) { module.def("handlers", jax_spec::handlers); }
