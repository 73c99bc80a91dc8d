// Compiles every kernel for the instruction set that the including file describes.
//
// The target is switched on only after the shared headers. With a compiler flag instead, the linker
// could pick an AVX-512 copy of some std:: function for use on every machine.
#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <span>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "common/noise.h"
#include "cpu/isa.h"
#include "cpu/pool.h"

#define PRAGMA(words) _Pragma(#words)
#define EXPANDED_PRAGMA(words) PRAGMA(words)
#if defined(ISA_TARGET) && defined(__clang__)
EXPANDED_PRAGMA(clang attribute push(__attribute__((target(ISA_TARGET))), apply_to = function))
#elif defined(ISA_TARGET)
EXPANDED_PRAGMA(GCC target(ISA_TARGET))
#endif

namespace jax_spec::ISA {
namespace {
// clang-format off
#include "cpu/kernels/vector.h"
#include "cpu/kernels/slim.h"
#include "cpu/kernels/tile.h"
#include "cpu/kernels/reduce.h"
#include "cpu/kernels/linear.h"
#include "cpu/kernels/norm.h"
#include "cpu/kernels/cache.h"
#include "cpu/kernels/segment.h"
#include "cpu/kernels/attention.h"
#include "cpu/kernels/select.h"
#include "cpu/kernels/penalties.h"
#include "cpu/kernels/sampling.h"
#include "cpu/kernels/experts.h"
#include "cpu/kernels/probe.h"
// clang-format on
}  // namespace

extern const Kernels kKernels{linear,         embed,       slim,        rms_norm,
                              append_kv,      attend,      penalize,    truncate,
                              draw,           log_sum_exp, top_k,       choose_experts,
                              grouped_linear, mix_experts, read_memory, multiply_registers};

}  // namespace jax_spec::ISA

#if defined(ISA_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
