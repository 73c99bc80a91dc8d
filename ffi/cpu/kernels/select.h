// Finds a row's best tokens without sorting it: a cheap bound leaves a short list to select from.

struct Candidate {
  float score;
  int32_t token;
};

// Ties go to the lower token id.
constexpr auto kBetter = [](const Candidate& a, const Candidate& b) {
  return a.score != b.score ? a.score > b.score : a.token < b.token;
};

// The tokens that score at least `floor` and more than -inf, in this thread's scratch.
template <class T>
std::span<Candidate> collect(const T* x, int64_t size, float floor) {
  Candidate* found = scratch<Candidate, struct Candidates>(size);
  const Vec bound = splat(std::max(floor, kLowest));
  size_t count = 0;
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec v = load(x + i, size - i, -kInfinity);
    for (uint32_t lanes = lanes_at_least(v, bound); lanes; lanes &= lanes - 1) {
      const int lane = std::countr_zero(lanes);
      found[count++] = {v[lane], int32_t(i + lane)};
    }
  }
  return {found, count};
}

// A score that at least k tokens reach: the k-th largest of the maxima of 4k or more groups.
template <class T>
float floor_of_top_k(const T* x, int64_t size, int64_t k) {
  const int64_t groups = round_up(4 * k, 4 * kLanes);
  if (groups >= size) return -kInfinity;
  float* maxima = scratch<float, struct Maxima>(groups);
  std::fill_n(maxima, groups, -kInfinity);
  for (int64_t i = 0, group = 0; i < size; i += kLanes) {
    store(maxima + group, max(load(x + i, size - i, -kInfinity), load(maxima + group)));
    group = group + kLanes < groups ? group + kLanes : 0;
  }
  std::nth_element(maxima, maxima + k - 1, maxima + groups, std::greater{});
  return maxima[k - 1];
}

// The worst of the fewest best candidates whose weights exp(score) reach `mass`.
Candidate last_of_nucleus(std::span<Candidate> candidates, double mass) {
  while (candidates.size() > 1) {
    const size_t half = candidates.size() / 2;
    std::nth_element(candidates.begin(), candidates.begin() + half, candidates.end(), kBetter);
    double better_mass = 0;
    for (const Candidate& better : candidates.first(half)) better_mass += std::exp(better.score);
    if (better_mass >= mass) {
      candidates = candidates.first(half);
    } else {
      candidates = candidates.subspan(half);
      mass -= better_mass;
    }
  }
  return candidates[0];
}

// Writes the best k scores and their tokens, or as many as lie above -inf.
template <class T>
void best_first(const T* x, int64_t size, int64_t k, float* scores, int32_t* tokens) {
  const std::span<Candidate> found = collect(x, size, floor_of_top_k(x, size, k));
  const int64_t count = std::min<int64_t>(k, found.size());
  std::partial_sort(found.begin(), found.begin() + count, found.end(), kBetter);
  for (int64_t rank = 0; rank < count; ++rank) {
    scores[rank] = found[rank].score;
    tokens[rank] = found[rank].token;
  }
}

void top_k(In<void, 2> logits, Ints rows, int32_t k, int32_t vocab_size, Out<float, 2> values,
           Out<int32_t, 2> tokens) {
  std::fill_n(values.data, rows.shape[0] * k, -kInfinity);
  std::fill_n(tokens.data, rows.shape[0] * k, -1);
  for_each_logits_row(logits, rows, [&](int64_t i, const auto* x) {
    best_first(x, vocab_size, k, values.at(i), tokens.at(i));
  });
}

void log_sum_exp(In<void, 2> logits, Ints rows, int32_t vocab_size, Out<float, 1> totals) {
  std::fill_n(totals.data, rows.shape[0], 0.0f);
  for_each_logits_row(logits, rows, [&](int64_t i, const auto* x) {
    const float peak = row_max(x, vocab_size);
    totals(i) = std::isfinite(peak) ? peak + std::log(sum_exp(x, vocab_size, peak)) : peak;
  });
}
