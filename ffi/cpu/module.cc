// The CPU handlers, and the choice of instruction set.
#include <pybind11/stl.h>

#include <atomic>
#include <string>
#include <vector>

#include "common/binding.h"
#include "cpu/handlers.h"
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

// Leaves its result unwritten, so that the system commits each page only when it is first used.
void reserve(ffi::AnyBuffer result) { expect_to_fill(result.untyped_data(), result.size_bytes()); }

void run(void (*body)(ffi::AnyBuffer), const Kernels&, Call call) { body(call.result()); }

template <auto kernel>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  auto call = +[](ffi::RemainingArgs operands, ffi::RemainingRets results) {
    return report_errors([&] { run(kernel, *chosen.load()->kernels, Call{operands, results}); });
  };
  static auto* bound = ffi::Ffi::Bind().RemainingArgs().RemainingRets().To(call).release();
  return bound->Call(frame);
}

pybind11::dict handlers() {
  pybind11::dict table;
  for_each_handler([&]<auto kernel>(const char* name) { table[name] = capsule(handler<kernel>); });
  table["reserve"] = capsule(handler<reserve>);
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
