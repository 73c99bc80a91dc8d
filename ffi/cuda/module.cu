// The CUDA handlers. They allocate nothing and never synchronise, and their grids follow from
// shapes alone, so CUDA graphs can capture them.
#include "common/atoms.h"
#include "common/binding.h"
#include "common/compact.h"
#include "common/outputs.h"
#include "cuda/attention.h"
#include "cuda/sampling.h"
#include "cuda/select.h"

namespace jax_spec {
namespace {

constexpr int kTeamThreads = 128;

template <auto body, class... Parameters>
__global__ void __launch_bounds__(kTeamThreads) run_as_team(Parameters... parameters) {
  __shared__ int64_t board[kTeamThreads];
  body(Team{blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x, board}, parameters...);
}

// A bookkeeping body strides over its work, on a fixed number of blocks.
template <auto body, int kBlocks, class... Parameters>
void run(void (*)(Team, Parameters...), cudaStream_t stream, Call call) {
  auto start = [&](Parameters... parameters) {
    launch(run_as_team<body, Parameters...>, kBlocks, kTeamThreads, stream, parameters...);
  };
  std::apply(start, call.parameters<Parameters...>());
}

// Any other launches its own kernels.
template <auto body, int, class... Parameters>
void run(void (*)(cudaStream_t, Parameters...), cudaStream_t stream, Call call) {
  std::apply(body, std::tuple_cat(std::tuple(stream), call.parameters<Parameters...>()));
}

template <auto body, int kBlocks = 0>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  auto call = +[](cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
    return report_errors(
        [&] { run<body, kBlocks>(body, stream, {operands, results, attributes}); });
  };
  static auto* bound = ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<cudaStream_t>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs()
                           .To(call, {ffi::Traits::kCmdBufferCompatible})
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

// Each stays here until it has passed and won on a real GPU.
pybind11::dict experimental_handlers() {
  pybind11::dict table;
  table["attend"] = capsule(handler<attend>);
  table["draw"] = capsule(handler<draw>);
  table["log_sum_exp"] = capsule(handler<log_sum_exp>);
  table["top_k"] = capsule(handler<top_k>);
  table["truncate"] = capsule(handler<truncate>);
  return table;
}

}  // namespace
}  // namespace jax_spec

PYBIND11_MODULE(_cuda, module) {
  module.def("handlers", jax_spec::handlers);
  module.def("experimental_handlers", jax_spec::experimental_handlers);
}
