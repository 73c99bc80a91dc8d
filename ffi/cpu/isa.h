// The floating-point kernels, once per instruction set. Each is defined in jax_spec/kernels/.
#pragma once

#include "common/array.h"

namespace jax_spec {

using Ints = In<int32_t, 1>;
using Floats = In<float, 1>;

enum class Gate : int32_t { kNone, kSilu, kGelu };

struct Kernels {
  void (*linear)(In<float, 2> x, In<void, 4> panels, Floats units, In<int32_t, 3> strays,
                 Floats bias, In<float, 2> residual, int32_t live_rows, int32_t features, Gate gate,
                 float scale, float cap, Out<float, 2> y);
  void (*embed)(In<void, 4> panels, Floats units, In<int32_t, 3> strays, Ints tokens,
                int32_t live_rows, int32_t features, float scale, Out<float, 2> y);
  void (*slim)(In<void, 4> panels, Out<uint32_t, 4> words, Out<float, 1> units,
               Out<int32_t, 3> strays, Out<bool, 1> fits);
  void (*rms_norm)(In<float, 2> x, Floats scale, Ints rows, In<float, 2> residual,
                   int32_t live_rows, float eps, Out<float, 2> y);
  void (*append_kv)(In<void, 5>, In<void, 5>, In<float, 2> qkv, In<float, 3> rotations, Ints cells,
                    In<float, 2> head_norms, int32_t layer, int32_t q_heads, float eps,
                    Out<void, 5> keys, Out<void, 5> values, Out<float, 2> queries);
  void (*attend)(In<float, 2> queries, In<void, 5> keys, In<void, 5> values, In<int32_t, 2> tables,
                 Ints seq, Ints q_start, Ints q_len, Ints total_extent, Ints prefix,
                 In<int32_t, 2> masks, int32_t layer, int32_t q_heads, int32_t q_block, float scale,
                 float cap, int32_t window, Out<float, 2> y);
  void (*penalize)(In<void, 2> logits, Ints rows, In<int32_t, 2> ids, Ints slots, Ints lengths,
                   Ints prompt_lengths, Floats repetition, Floats presence, Floats frequency,
                   Ints ngram_size, In<int32_t, 2> edit_ids, In<float, 2> edits, int32_t vocab_size,
                   Out<float, 2> scores);
  void (*truncate)(In<float, 2>, In<bool, 1> live, Floats temperature, Ints top_k, Floats top_p,
                   Floats min_p, Out<float, 2> scores);
  void (*draw)(In<float, 2> scores, In<bool, 1> live, In<bool, 1> greedy, In<uint32_t, 2> keys,
               Out<int32_t, 1> tokens);
  void (*log_sum_exp)(In<void, 2> logits, Ints rows, int32_t vocab_size, Out<float, 1> totals);
  void (*top_k)(In<void, 2> logits, Ints rows, int32_t k, int32_t vocab_size, Out<float, 2> values,
                Out<int32_t, 2> tokens);
  void (*choose_experts)(In<float, 2> logits, int32_t live_rows, int32_t k, bool renormalize,
                         Out<int32_t, 2> chosen, Out<float, 2> gates);
  void (*grouped_linear)(In<float, 3> x, In<void, 5> panels, In<float, 2> units,
                         In<int32_t, 4> strays, In<int32_t, 2> groups, int32_t live_rows,
                         int32_t features, Gate gate, Out<float, 3> y);
  void (*mix_experts)(In<float, 3> outputs, In<float, 2> gates, In<float, 2> residual,
                      int32_t live_rows, float scale, Out<float, 2> y);
  void (*read_memory)(In<uint32_t, 2> words, int32_t streams, Out<uint32_t, 1> checksums);
  void (*multiply_registers)(In<void, 1> weights, int32_t repeats, Out<float, 1> products);
};

// clang-format off
namespace portable { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512_bf16 { extern const Kernels kKernels; }
// clang-format on

}  // namespace jax_spec
