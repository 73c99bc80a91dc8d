// Truncation and the Gumbel-max draw.

// The worst token that min-p, top-k and top-p leave of `z`, whose maximum is 0.
Candidate last_kept(const float* z, int64_t size, int64_t k, float top_p, float min_p) {
  float floor = min_p > 0 ? std::min(0.0f, std::log(min_p)) : -kInfinity;
  std::span<Candidate> found;
  if (0 < k && k < size) {
    found = collect(z, size, std::max(floor, floor_of_top_k(z, size, k)));
    if (k <= std::ssize(found)) {
      std::nth_element(found.begin(), found.begin() + k - 1, found.end(), kBetter);
      floor = found[k - 1].score;  // its ties stay
      auto kept = [floor](const Candidate& c) { return c.score >= floor; };
      found = {found.begin(), std::partition(found.begin(), found.end(), kept)};
    }
  }
  if (!(top_p < 1)) return {floor, INT32_MAX};

  double total = 0;
  for (const Candidate& candidate : found) total += std::exp(candidate.score);
  if (found.empty()) {
    total = sum_exp(z, size, 0, floor);
    // Tokens below this hold less than 1 - top_p even all together, so none is in the nucleus.
    const float negligible = std::log((1 - top_p) * total / size);
    found = collect(z, size, std::clamp(negligible, floor, 0.0f));
  }
  return last_of_nucleus(found, top_p * total);
}

void truncate(In<float, 2>, In<bool, 1> live, Floats temperature, Ints top_k, Floats top_p,
              Floats min_p, Out<float, 2> scores) {
  const int64_t size = scores.shape[1];
  for_each_live(scores.shape[0], live, [&](int64_t row) {
    float* z = scores.at(row);
    const float peak = row_max(z, size), divisor = temperature(row);
    if (!std::isfinite(peak) || !(0 < divisor && divisor < kInfinity)) return;
    for (int64_t i = 0; i < size; i += kLanes) {
      store(z + i, size - i, (load(z + i, size - i) - peak) / divisor);
    }
    const Candidate last = last_kept(z, size, top_k(row), top_p(row), min_p(row));
    if (last.score == -kInfinity) return;
    const Vec cutoff = splat(last.score);
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec v = load(z + i, size - i);
      const Vec tie = lane_ids() + int32_t(i) <= last.token ? v : splat(-kInfinity);
      store(z + i, size - i, v > cutoff ? v : v == cutoff ? tie : splat(-kInfinity));
    }
  });
}

int32_t gumbel_argmax(const float* z, int64_t size, const uint32_t* key) {
  Candidate best{std::numeric_limits<float>::lowest(), -1};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec v = load(z + i, size - i, -kInfinity);
    if (!lanes_at_least(v + 23.0f, splat(best.score))) continue;  // no noise is that large
    BitVec bits = BitVec(lane_ids() + int32_t(i));
    hash_tokens(bits, key);
    const Vec counted = __builtin_convertvector(IntVec(bits >> 1), Vec);
    const Vec uniform = min((counted + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
    // The noise is below -log(uniform), which the exponent bounds, so few tokens need logarithms.
    const Vec ceiling = __builtin_convertvector(127 - (IntVec(uniform) >> 23), Vec) * 0.7f;
    for (uint32_t lanes = lanes_at_least(v + ceiling, splat(best.score)); lanes;
         lanes &= lanes - 1) {
      const int lane = std::countr_zero(lanes);
      const float score = v[lane] - std::log(-std::log1p(-uniform[lane]));
      if (score > best.score || best.token < 0) best = {score, int32_t(i + lane)};
    }
  }
  return best.token;
}

int32_t first_reaching(const float* z, int64_t size, float peak) {
  for (int64_t i = 0;; i += kLanes) {
    const uint32_t lanes = lanes_at_least(load(z + i, size - i, -kInfinity), splat(peak));
    if (lanes) return i + std::countr_zero(lanes);
  }
}

void draw(In<float, 2> scores, In<bool, 1> live, In<bool, 1> greedy, In<uint32_t, 2> keys,
          Out<int32_t, 1> tokens) {
  constexpr int32_t kNoToken = -1, kNotANumber = -2;
  const int64_t size = scores.shape[1];
  std::fill_n(tokens.data, tokens.shape[0], kNoToken);
  for_each_live(scores.shape[0], live, [&](int64_t row) {
    const float* z = scores.at(row);
    const float peak = row_max(z, size);
    tokens(row) = peak == -kInfinity     ? kNoToken
                  : !std::isfinite(peak) ? kNotANumber
                  : greedy(row)          ? first_reaching(z, size, peak)
                                         : gumbel_argmax(z, size, keys.at(row));
  });
}
