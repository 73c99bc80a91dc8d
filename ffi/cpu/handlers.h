// The CPU's handlers by name, and how one is called.
#pragma once

#include <tuple>

#include "common/atoms.h"
#include "common/compact.h"
#include "common/outputs.h"
#include "cpu/isa.h"

namespace jax_spec {

// Calls `visit.operator()<kernel>(name)` for each.
template <class Visit>
void for_each_handler(Visit visit) {
#define BOOKKEEPING(name) visit.template operator()<name>(#name)
#define ARITHMETIC(name) visit.template operator()<&Kernels::name>(#name)
  BOOKKEEPING(build_atoms);
  BOOKKEEPING(compact_cache);
  BOOKKEEPING(copy_next_step_ids);
  BOOKKEEPING(transpose_log_probs);
  ARITHMETIC(append_kv);
  ARITHMETIC(attend);
  ARITHMETIC(choose_experts);
  ARITHMETIC(draw);
  ARITHMETIC(embed);
  ARITHMETIC(grouped_linear);
  ARITHMETIC(linear);
  ARITHMETIC(log_sum_exp);
  ARITHMETIC(mix_experts);
  ARITHMETIC(multiply_registers);
  ARITHMETIC(penalize);
  ARITHMETIC(read_memory);
  ARITHMETIC(rms_norm);
  ARITHMETIC(slim);
  ARITHMETIC(top_k);
  ARITHMETIC(truncate);
#undef BOOKKEEPING
#undef ARITHMETIC
}

template <class... Parameters>
void run(void (*body)(Team, Parameters...), const Kernels&, auto call) {
  std::apply(body, std::tuple_cat(std::tuple(Team{}), call.template parameters<Parameters...>()));
}

template <class... Parameters>
void run(void (*Kernels::*kernel)(Parameters...), const Kernels& kernels, auto call) {
  std::apply(kernels.*kernel, call.template parameters<Parameters...>());
}

}  // namespace jax_spec
