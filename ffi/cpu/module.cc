// The CPU handlers, and the choice of instruction set.
#include <pybind11/stl.h>

#include <atomic>
#include <string>
#include <vector>

#include "common/atoms.h"
#include "common/binding.h"
#include "common/compact.h"
#include "common/outputs.h"
#include "cpu/isa.h"
#include "cpu/pool.h"

namespace jax_spec {
namespace {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// What this machine can run, slowest first.
std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets{{"portable", &portable::kKernels}};
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
  if (!(HAS("avx2") && HAS("fma"))) return sets;  // every such CPU has F16C
  sets.push_back({"avx2", &avx2::kKernels});
  if (!(HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))) return sets;
  sets.push_back({"avx512", &avx512::kKernels});
  if (HAS("avx512bf16") && HAS("avx512vnni") && HAS("avx512vbmi"))
    sets.push_back({"avx512_bf16", &avx512_bf16::kKernels});
#endif
  return sets;
}

const std::vector<InstructionSet> available = detect();
std::atomic<const InstructionSet*> chosen = &available.back();

template <class... Parameters>
void run(void (*body)(Team, Parameters...), Call call) {
  std::apply(body, std::tuple_cat(std::tuple(Team{}), call.parameters<Parameters...>()));
}

template <class... Parameters>
void run(void (*Kernels::*kernel)(Parameters...), Call call) {
  std::apply(chosen.load()->kernels->*kernel, call.parameters<Parameters...>());
}

// Leaves its result unwritten, so that the system commits each page only when it is first used.
void reserve(ffi::AnyBuffer result) { expect_to_fill(result.untyped_data(), result.size_bytes()); }

void run(void (*body)(ffi::AnyBuffer), Call call) { body(call.result()); }

template <auto kernel>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  auto call = +[](ffi::RemainingArgs operands, ffi::RemainingRets results) {
    return report_errors([&] { run(kernel, {operands, results}); });
  };
  static auto* bound = ffi::Ffi::Bind().RemainingArgs().RemainingRets().To(call).release();
  return bound->Call(frame);
}

pybind11::dict handlers() {
  pybind11::dict table;
  table["append_kv"] = capsule(handler<&Kernels::append_kv>);
  table["attend"] = capsule(handler<&Kernels::attend>);
  table["build_atoms"] = capsule(handler<build_atoms>);
  table["choose_experts"] = capsule(handler<&Kernels::choose_experts>);
  table["compact_cache"] = capsule(handler<compact_cache>);
  table["copy_next_step_ids"] = capsule(handler<copy_next_step_ids>);
  table["draw"] = capsule(handler<&Kernels::draw>);
  table["embed"] = capsule(handler<&Kernels::embed>);
  table["grouped_linear"] = capsule(handler<&Kernels::grouped_linear>);
  table["linear"] = capsule(handler<&Kernels::linear>);
  table["log_sum_exp"] = capsule(handler<&Kernels::log_sum_exp>);
  table["mix_experts"] = capsule(handler<&Kernels::mix_experts>);
  table["multiply_registers"] = capsule(handler<&Kernels::multiply_registers>);
  table["penalize"] = capsule(handler<&Kernels::penalize>);
  table["read_memory"] = capsule(handler<&Kernels::read_memory>);
  table["reserve"] = capsule(handler<reserve>);
  table["rms_norm"] = capsule(handler<&Kernels::rms_norm>);
  table["slim"] = capsule(handler<&Kernels::slim>);
  table["top_k"] = capsule(handler<&Kernels::top_k>);
  table["transpose_log_probs"] = capsule(handler<transpose_log_probs>);
  table["truncate"] = capsule(handler<&Kernels::truncate>);
  return table;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : available) names.push_back(set.name);
  return names;
}

}  // namespace
}  // namespace jax_spec

PYBIND11_MODULE(_cpu, module) {
  using namespace jax_spec;
  module.def("handlers", handlers);
  module.def("thread_count", thread_count);
  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", [] { return chosen.load()->name; });
  module.def("choose_instruction_set", [](size_t index) { chosen = &available.at(index); });
}
