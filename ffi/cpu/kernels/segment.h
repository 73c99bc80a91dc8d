// Attention of a few queries over one segment of positions, and how segments add up.
//
// A query sees a prefix of the cache, then the rows that its mask picks. Its scores are closed up
// into logical order before anything is summed, and segments are cut by logical position, so a
// node of a tree gets the very bits that plain decoding would compute at its position.

constexpr int kSegment = 256;
constexpr int kMixRows = 6;
constexpr int kMixVectors = kAccumulators / kMixRows;

// Running softmaxes. Each row holds the mix of the values, then its peak score and total weight.
struct Mixes {
  float* data;
  int64_t width;

  static int64_t floats(int64_t rows, int64_t width) { return rows * (width + kLanes); }
  Mixes from(int64_t row) const { return {data + floats(row, width), width}; }
  float* sums(int64_t row) const { return from(row).data; }
  float& peak(int64_t row) const { return sums(row)[width]; }
  float& total(int64_t row) const { return sums(row)[width + 1]; }

  void clear(int64_t rows) const {
    std::fill_n(data, floats(rows, width), 0.0f);
    for (int64_t r = 0; r < rows; ++r) peak(r) = kLowest;
  }

  // Exact where either side is clear.
  void absorb(const Mixes& later, int64_t rows) const {
    for (int64_t r = 0; r < rows; ++r) {
      const float top = std::max(peak(r), later.peak(r));
      const Vec fade = exp(splat(peak(r) - top)), gain = exp(splat(later.peak(r) - top));
      for (int64_t d = 0; d < width; d += kLanes) {
        store(sums(r) + d, fma(gain, load(later.sums(r) + d), fade * load(sums(r) + d)));
      }
      peak(r) = top;
      total(r) = fade[0] * total(r) + gain[0] * later.total(r);
    }
  }
};

// `count` values that lie in runs of `length`, and as many runs to fetch meanwhile.
template <class T>
struct Runs {
  const T *const *values, *const *upcoming;
  int64_t length, count;
};

// sums[r] += weights[r][i] * values[i] for each i in order, in the columns from `first` on.
template <class T, int kRows, int kVectors>
INLINE void mix_columns(const float* weights, int64_t stride, const Runs<T>& runs, int64_t first,
                        Mixes mixes) {
  Vec total[kRows][kVectors];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) total[r][v] =
        load(mixes.sums(r) + first + v * kLanes);
  }
  for (int64_t i = 0, run = 0; i < runs.count; ++run) {
    const T *values = runs.values[run] + first, *upcoming = runs.upcoming[run] + first;
    for (const int64_t end = std::min(runs.count, i + runs.length); i < end; ++i) {
      Vec value[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes * sizeof(T) % 64 == 0) prefetch(upcoming + v * kLanes);
        value[v] = load(values + v * kLanes);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec weight = splat(weights[r * stride + i]);
        UNROLL for (int v = 0; v < kVectors; ++v) total[r][v] = fma(weight, value[v], total[r][v]);
      }
      values += mixes.width, upcoming += mixes.width;
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v)
        store(mixes.sums(r) + first + v * kLanes, total[r][v]);
  }
}

template <class T>
void mix(int64_t rows, const float* weights, int64_t stride, const Runs<T>& runs, Mixes mixes) {
  if (runs.count <= 0) return;
  for (; rows > 0; rows -= kMixRows, weights += kMixRows * stride, mixes = mixes.from(kMixRows)) {
    with_constant<kMixRows>(rows, [&](auto constant) {
      int64_t d = 0;
      for (; d + kMixVectors * kLanes <= mixes.width; d += kMixVectors * kLanes) {
        mix_columns<T, constant, kMixVectors>(weights, stride, runs, d, mixes);
      }
      for (; d < mixes.width; d += kLanes) {
        mix_columns<T, constant, 1>(weights, stride, runs, d, mixes);
      }
    });
  }
}

// The keys and values of one head of one sequence, by cache row.
template <class T>
struct HeadPages {
  using List = std::array<const T*, kSegment / kBlock>;

  In<T, 5> keys, values;
  const int32_t* table;
  int64_t layer, head, extent;
  int64_t width = values.shape[4];

  int64_t block(int64_t row) const {
    return clip(table[std::min(row, extent - 1) / kBlock], 0, keys.shape[1] - 1);
  }
  const T* key(int64_t row) const { return keys.at(layer, block(row), head * width / kDepth<T>); }
  const T* value(int64_t row) const { return values.at(layer, block(row), head, row % kBlock); }

  List list(const T* (HeadPages::*page)(int64_t) const, int64_t begin) const {
    List pages;
    for (size_t i = 0; i < pages.size(); ++i) pages[i] = (this->*page)(begin + i * kBlock);
    return pages;
  }
};

// The cache rows that one query sees.
struct Sight {
  int64_t prefix, extent;
  std::span<const int32_t> mask;

  // Calls `visit(position, cache row)` for each position from `first` on, which must not lie past
  // the prefix. Returns the logical length.
  template <class Visit>
  int64_t for_each(int64_t first, Visit visit) const {
    int64_t position = first;
    for (; position < prefix; ++position) visit(position, position);
    for (size_t word = 0; word < mask.size(); ++word) {
      for (uint32_t bits = mask[word]; bits; bits &= bits - 1) {
        const int64_t row = prefix + 32 * word + std::countr_zero(bits);
        if (row < extent) visit(position++, row);
      }
    }
    return position;
  }
};

struct Softmax {
  float scale, cap;
  int64_t window;

  // Turns `count` scores into unnormalised weights, of which the first `hidden` are 0.
  INLINE void weigh(float* scores, int64_t hidden, int64_t count, float& peak, float& total) const {
    Vec best = splat(kLowest), sum{};
    for (int32_t i = 0; i < count; i += kLanes) {
      const IntVec index = lane_ids() + i;
      const Vec scaled = load(scores + i) * scale,
                capped = cap > 0 ? soft_cap(scaled, cap) : scaled;
      const Vec score = (index >= int32_t(hidden)) & (index < int32_t(count)) ? capped : -kInfinity;
      store(scores + i, score);
      best = max(score, best);
    }
    const float top = peak = max_lane(best);
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec weights = exp(load(scores + i) - top);
      store(scores + i, weights);
      sum += weights;
    }
    total = sum_lanes(sum);
  }
};

// Pages lie scattered, where the hardware would not foresee them. So the product with the keys
// fetches the values, and the mix of the values fetches the keys that come next.
template <class T>
struct Segment {
  const HeadPages<T>& pages;
  int64_t begin;
  typename HeadPages<T>::List next_keys, values = pages.list(&HeadPages<T>::value, begin);

  // Adds this segment to the mixes of one tile of packed queries.
  void attend(const Input<T>* queries, std::span<const Sight> sights, const Softmax& softmax,
              Mixes mixes) const {
    const int64_t rows = sights.size(), end = begin + kSegment, width = pages.width;
    int64_t shared = pages.extent;  // the prefix that every query sees
    for (const Sight& sight : sights) shared = std::min(shared, sight.prefix);
    // A node's cache row may lie any way past its position.
    const int64_t scored = (end <= shared ? end : pages.extent) - begin;
    const int64_t stride = round_up(scored, kPanel) + kBlock;
    float* scores = scratch<float, struct Scores>(rows * stride);
    for (int64_t i = 0; i < scored; i += kPanel) {
      const T* const* fetched = &values[i % kSegment / kBlock];
      Weights<T> keys{{pages.key(begin + i), pages.key(begin + i + kBlock)},
                      kBlock * kDepth<T>,
                      {uintptr_t(fetched[0]), uintptr_t(fetched[1])},
                      kBlock * kDepth<T> * sizeof(T)};
      multiply_tile<T>(queries, rows, keys, width / kRun, scores + i, stride);
    }

    const Mixes own{scratch<float, struct SegmentMixes>(Mixes::floats(rows, width)), width};
    const int64_t common = clip(shared - begin, 0, kSegment);
    const T** tails = scratch<const T*, struct Tails>(rows * kSegment);
    int64_t counts[kTileRows];
    own.clear(rows);
    for (int64_t r = 0; r < rows; ++r) {
      float* row_scores = scores + r * stride;
      const int64_t length = sights[r].for_each(shared, [&](int64_t position, int64_t row) {
        if (!within(position - begin, kSegment)) return;
        row_scores[position - begin] = row_scores[row - begin];
        tails[r * kSegment + position - begin - common] = pages.value(row);
      });
      counts[r] = clip(length - begin, 0, kSegment);
      const int64_t hidden = clip(length - softmax.window - begin, 0, kSegment);
      softmax.weigh(row_scores, hidden, counts[r], own.peak(r), own.total(r));
    }
    mix<T>(rows, scores, stride, {values.data(), next_keys.data(), kBlock, common}, own);
    for (int64_t r = 0; r < rows; ++r) {
      const Runs<T> tail{tails + r * kSegment, tails + r * kSegment, 1, counts[r] - common};
      mix(1, scores + r * stride + common, stride, tail, own.from(r));
    }
    mixes.absorb(own, rows);
  }
};
