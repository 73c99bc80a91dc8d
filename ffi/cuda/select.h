// Reductions over chosen rows of logits. The definitions are in jax_spec/kernels/select.py.
#pragma once

#include "cuda/row.h"

namespace jax_spec {

// An idle row is empty.
template <class T>
DEVICE Row<T> chosen_row(In<T, 2> logits, Ints rows, int vocab_size) {
  const int row = rows(blockIdx.x);
  return within(row, logits.shape[0]) ? Row<T>{logits.at(row), vocab_size} : Row<T>{};
}

template <class T>
__global__ void __launch_bounds__(kRowThreads)
    log_sum_exp_rows(In<T, 2> logits, Ints rows, int vocab_size, Out<float, 1> totals) {
  const Row<T> row = chosen_row(logits, rows, vocab_size);
  const float peak = row.size ? row.peaks().all : 0;
  float total = 0;
  row.for_each([&](float logit, int) { total += expf(logit - peak); });
  const float rest = row.size && isfinite(peak) ? logf(sum(total)) : 0;
  if (threadIdx.x == 0) totals(blockIdx.x) = peak + rest;
}

template <class T>
__global__ void __launch_bounds__(kRowThreads)
    top_k_rows(In<T, 2> logits, Ints rows, int vocab_size, Out<float, 2> values,
               Out<int32_t, 2> tokens) {
  const int i = blockIdx.x, k = values.shape[1];
  for (int place = threadIdx.x; place < k; place += kRowThreads) {
    values(i, place) = -INFINITY, tokens(i, place) = -1;
  }
  const Row<T> row = chosen_row(logits, rows, vocab_size);
  if (!row.size) return;
  Selector<T> selector(row);
  const Key bound = bound_top_k(row.peaks().own, k);
  Key low = 0;
  for (int done = 0; done < k && low <= bound; done += selector.kCapacity) {  // a list at a time
    const Key high = selector.find(bound, min(k, done + selector.kCapacity), CountEach{});
    selector.list(low, high);
    selector.rank(low, high, CountEach{}, [&](Key key, Weight before) {
      values(i, done + before) = score_of(key), tokens(i, done + before) = key & kAnyToken;
    });
    low = high + 1;
  }
}

template <class Body>
void with_type(In<void, 2> logits, Body body) {
  if (logits.dtype == Dtype::kF32) return body(logits.as<const float>(), 0.0f);
  if (logits.dtype == Dtype::kF16) return body(logits.as<const __half>(), __half{});
  body(logits.as<const __nv_bfloat16>(), __nv_bfloat16{});
}

inline void log_sum_exp(cudaStream_t stream, In<void, 2> logits, Ints rows, int32_t vocab_size,
                        Out<float, 1> totals) {
  with_type(logits, [&](auto typed, auto zero) {
    launch(log_sum_exp_rows<decltype(zero)>, rows.shape[0], kRowThreads, stream, typed, rows,
           vocab_size, totals);
  });
}

inline void top_k(cudaStream_t stream, In<void, 2> logits, Ints rows, int32_t /*k*/,
                  int32_t vocab_size, Out<float, 2> values, Out<int32_t, 2> tokens) {
  with_type(logits, [&](auto typed, auto zero) {
    launch(top_k_rows<decltype(zero)>, rows.shape[0], kRowThreads, stream, typed, rows, vocab_size,
           values, tokens);
  });
}

}  // namespace jax_spec
