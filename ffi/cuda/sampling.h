// Truncation and the Gumbel-max draw. The definitions are in jax_spec/kernels/sampling.py.
#pragma once

#include "common/noise.h"
#include "cuda/row.h"

namespace jax_spec {

// The last token that min-p, top-k and top-p leave of `z`, whose maximum is 0.
DEVICE Key last_kept(Row<float> z, float own_peak, int k, float top_p, float min_p) {
  Selector<float> selector(z);
  Key last = down_to(min_p > 0 ? fminf(0, logf(min_p)) : -INFINITY);
  if (0 < k && k < z.size) {
    last = selector.find(min(last, bound_top_k(own_peak, k)), k, CountEach{}) | kAnyToken;
  }
  if (!(top_p < 1)) return last;

  constexpr float kUnit = 0x1p38f;  // the weights of 2^25 tokens cannot overflow
  auto weigh = [](Key key) { return Weight(expf(score_of(key)) * kUnit); };
  const Weight total = selector.weight(0, last, weigh);
  // Tokens below this hold less than 1 - top_p even all together, so none is in the nucleus.
  const float negligible = fminf(0, logf((1 - top_p) * (total / kUnit) / z.size));
  const Weight target = ceil(fmax(1.0, double(top_p) * total));
  return selector.find(min(last, down_to(negligible)), target, weigh);
}

static __global__ void __launch_bounds__(kRowThreads)
    truncate_rows(In<bool, 1> live, Floats temperature, Ints top_k, Floats top_p, Floats min_p,
                  Out<float, 2> scores) {
  const int i = blockIdx.x;
  const float divisor = temperature(i);
  if (!live(i) || !(0 < divisor && divisor < INFINITY)) return;
  float* z = scores.at(i);
  const Row<float> row{z, int(scores.shape[1])};
  const auto peaks = row.peaks();
  if (!isfinite(peaks.all)) return;

  auto rescale = [&](float score) { return (score - peaks.all) / divisor; };
  row.for_each([&](float score, int token) { z[token] = rescale(score); });
  const Key last = last_kept(row, rescale(peaks.own), top_k(i), top_p(i), min_p(i));
  if (last == down_to(-INFINITY)) return;
  row.for_each([&](float score, int token) {
    if (key_of(score, token) > last) z[token] = -INFINITY;
  });
}

inline void truncate(cudaStream_t stream, In<float, 2> /*scores*/, In<bool, 1> live,
                     Floats temperature, Ints top_k, Floats top_p, Floats min_p,
                     Out<float, 2> scores) {
  launch(truncate_rows, live.shape[0], kRowThreads, stream, live, temperature, top_k, top_p, min_p,
         scores);
}

DEVICE int32_t draw_token(Row<float> row, bool greedy, const uint32_t* key) {
  constexpr int32_t kNoToken = -1, kNotANumber = -2;
  const float peak = row.peaks().all;
  if (!isfinite(peak)) return peak == -INFINITY ? kNoToken : kNotANumber;

  // Noise lies between -3 and 23, and below -log(uniform): few tokens need logarithms to lose.
  const float floor = peak - 3;
  const uint32_t words[] = {key[0], key[1]};
  Key best = ~Key{0};
  row.for_each([&](float score, int token) {
    if (score + 23 < floor) return;
    if (!greedy) {
      uint32_t bits = token;
      hash_tokens(bits, words);
      const float uniform = fminf((float(bits >> 1) + 0.5f) * 0x1p-31f, 1 - 0x1p-24f);
      if (score + 0.7f * (127 - (__float_as_uint(uniform) >> 23)) < floor) return;
      score -= logf(-log1pf(-uniform));
    }
    best = min(best, key_of(score, token));
  });
  return reduce(best, [](Key a, Key b) { return min(a, b); }) & kAnyToken;
}

static __global__ void __launch_bounds__(kRowThreads)
    draw_rows(In<float, 2> scores, In<bool, 1> live, In<bool, 1> greedy, In<uint32_t, 2> keys,
              Out<int32_t, 1> tokens) {
  const int i = blockIdx.x, size = live(i) ? scores.shape[1] : 0;
  const int32_t token = draw_token({scores.at(i), size}, greedy(i), keys.at(i));
  if (threadIdx.x == 0) tokens(i) = token;
}

inline void draw(cudaStream_t stream, In<float, 2> scores, In<bool, 1> live, In<bool, 1> greedy,
                 In<uint32_t, 2> keys, Out<int32_t, 1> tokens) {
  launch(draw_rows, live.shape[0], kRowThreads, stream, scores, live, greedy, keys, tokens);
}

}  // namespace jax_spec
