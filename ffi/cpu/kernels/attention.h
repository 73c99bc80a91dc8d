// Paged tree attention over atoms.
//
// A query sees a prefix of the cache, then the rows that its mask picks. Its scores are closed up
// into logical order before anything is summed, so a node of a tree gets the very bits that plain
// decoding would compute at its position.

constexpr int kMixRows = 6;
constexpr int kMixVectors = kAccumulators / kMixRows;

// sums[r] += weights[r][i] * values[i], for i in [0, count) in order.
template <class T, int kRows, int kVectors>
INLINE void mix_columns(const float* weights, int64_t stride, const T* values, int64_t count,
                        int64_t width, float* sums) {
  Vec total[kRows][kVectors];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) total[r][v] = load(sums + r * width + v * kLanes);
  }
  for (int64_t i = 0; i < count; ++i) {
    Vec value[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) value[v] = load(values + i * width + v * kLanes);
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec weight = splat(weights[r * stride + i]);
      UNROLL for (int v = 0; v < kVectors; ++v) total[r][v] = fma(weight, value[v], total[r][v]);
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) store(sums + r * width + v * kLanes, total[r][v]);
  }
}

template <class T>
void mix(int64_t rows, const float* weights, int64_t stride, const T* values, int64_t count,
         int64_t width, float* sums) {
  for (; rows > 0; rows -= kMixRows, weights += kMixRows * stride, sums += kMixRows * width) {
    with_constant<kMixRows>(rows, [&](auto constant) {
      int64_t d = 0;
      for (; d + kMixVectors * kLanes <= width; d += kMixVectors * kLanes) {
        mix_columns<T, constant, kMixVectors>(weights, stride, values + d, count, width, sums + d);
      }
      for (; d < width; d += kLanes) {
        mix_columns<T, constant, 1>(weights, stride, values + d, count, width, sums + d);
      }
    });
  }
}

// The keys and values of one head of one sequence, by cache row.
template <class T>
struct HeadPages {
  In<T, 5> keys, values;
  const int32_t* table;
  int64_t layer, head, extent;
  int64_t width = values.shape[4];

  int64_t block(int64_t row) const { return clip(table[row / kBlock], 0, keys.shape[1] - 1); }
  const T* key(int64_t row) const { return keys.at(layer, block(row), head * width / kDepth<T>); }
  const T* value(int64_t row) const { return values.at(layer, block(row), head, row % kBlock); }

  // Pages lie scattered, where the hardware would not foresee them. Values follow the last keys.
  void prefetch(int64_t row) const {
    const int64_t end = round_up(extent, kBlock);
    if (row >= 2 * end) return;
    const char* page = reinterpret_cast<const char*>(row < end ? key(row) : value(row - end));
    for (size_t i = 0; i < kBlock * width * sizeof(T); i += 64) __builtin_prefetch(page + i, 0, 2);
  }
};

// The cache rows that one query sees.
struct Sight {
  int64_t prefix, extent;
  std::span<const int32_t> mask;

  // Calls `visit(position, cache row)` for each row past the prefix. Returns the logical length.
  template <class Visit>
  int64_t for_each_masked(Visit visit) const {
    int64_t position = prefix;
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

  // Turns scores by cache row into unnormalised weights by position, from `start` on.
  // Returns their sum.
  float weigh(float* scores, int64_t start, const Sight& sight) const {
    const int64_t length =
        sight.for_each_masked([&](int64_t to, int64_t row) { scores[to] = scores[row]; });
    for (int64_t i = start; i < length; i += kLanes) {
      const Vec score = load(scores + i) * scale;
      store(scores + i, cap > 0 ? soft_cap(score, cap) : score);
    }
    std::fill(scores + start, scores + std::max(start, length - window), -kInfinity);
    store(scores + length, splat(-kInfinity));
    const float peak = row_max(scores + start, round_up(length - start, kLanes));
    Vec total{};
    for (int64_t i = start; i < length; i += kLanes) {
      const Vec weights = exp(load(scores + i) - peak);
      store(scores + i, weights);
      total += weights;
    }
    return sum_lanes(total);
  }
};

struct Query {
  const float* input;
  float* output;
  Sight sight;
};

template <class T>
void attend_tile(std::span<const Query> queries, const HeadPages<T>& pages, int64_t head_size,
                 const Softmax& softmax, bool cold) {
  constexpr int64_t kAhead = 4 * kBlock;
  const int64_t rows = queries.size(), width = pages.width, extent = pages.extent;
  const int64_t stride = round_up(extent, kPanel) + kBlock;
  Input<T>* packed = scratch<Input<T>, struct PackedQueries>(rows * width);
  float* scores = scratch<float, struct Scores>(rows * stride);
  float* sums = scratch<float, struct Sums>(rows * width);

  int64_t shared = extent;  // the prefix that every query sees
  for (int64_t r = 0; r < rows; ++r) {
    pack_row<T>(packed, rows, r, queries[r].input, head_size);
    shared = std::min(shared, queries[r].sight.prefix);
  }
  const int64_t start = std::max<int64_t>(0, shared - softmax.window) / kPanel * kPanel;

  for (int64_t row = start; row < extent; row += kPanel) {
    if (cold) pages.prefetch(row + kAhead), pages.prefetch(row + kAhead + kBlock);
    const T* second = pages.key(row + kBlock < extent ? row + kBlock : row);
    Weights<T> weights{{pages.key(row), second}, kBlock * kDepth<T>};
    multiply_tile<T, false>(packed, rows, weights, width / kRun, scores + row, stride);
  }
  float totals[kTileRows];
  for (int64_t r = 0; r < rows; ++r) {
    totals[r] = softmax.weigh(scores + r * stride, start, queries[r].sight);
  }

  std::fill_n(sums, rows * width, 0.0f);
  for (int64_t row = start; row < shared; row += kBlock) {
    if (cold) pages.prefetch(round_up(extent, kBlock) + row + kAhead);
    mix(rows, scores + row, stride, pages.value(row), std::min<int64_t>(kBlock, shared - row),
        width, sums);
  }
  for (int64_t r = 0; r < rows; ++r) {
    float* sum = sums + r * width;
    auto add = [&](int64_t position, int64_t row) {
      mix(1, scores + r * stride + position, stride, pages.value(row), 1, width, sum);
    };
    for (int64_t row = shared; row < queries[r].sight.prefix; ++row) add(row, row);
    queries[r].sight.for_each_masked(add);
    for (int64_t d = 0; d < head_size; d += kLanes) {
      store(queries[r].output + d, head_size - d, load(sum + d) / totals[r]);
    }
  }
}

void attend(In<float, 2> queries, In<void, 5> keys, In<void, 5> values, In<int32_t, 2> tables,
            Ints seq, Ints q_start, Ints q_len, Ints total_extent, Ints prefix,
            In<int32_t, 2> masks, int32_t layer, int32_t q_heads, int32_t /*q_block*/, float scale,
            float cap, int32_t window, Out<float, 2> y) {
  const int64_t kv_heads = values.shape[2], group = q_heads / kv_heads;
  const int64_t head_size = queries.shape[1] / q_heads;
  if (!within(layer, values.shape[0])) throw std::invalid_argument("the cache has no such layer");
  const Softmax softmax{scale, cap, window > 0 ? window : INT32_MAX};
  int64_t atoms = seq.shape[0];
  while (atoms > 0 && q_len(atoms - 1) <= 0) --atoms;

  // Atoms of one head are neighbours, so a prompt's keys stay in the thread's cache.
  with_type(keys.dtype, [&]<class T>(T) {
    parallel_for(kv_heads * atoms, [&](int64_t task) {
      const int64_t head = task / atoms, atom = task % atoms;
      if (!within(seq(atom), tables.shape[0]) || !within(q_start(atom), y.shape[0])) return;
      const int64_t extent = clip(total_extent(atom), 0, tables.shape[1] * kBlock);
      const HeadPages<T> pages{
          keys.as<const T>(), values.as<const T>(), tables.at(seq(atom)), layer, head, extent};
      const Tiling tiles{clip(q_len(atom), 0, y.shape[0] - q_start(atom)) * group};
      for (int64_t tile = 0; tile < tiles.count; ++tile) {
        Query tile_queries[kTileRows];
        for (int64_t r = 0; r < tiles.height(tile); ++r) {
          const int64_t index = tiles.first(tile) + r, row = q_start(atom) + index / group;
          const int64_t column = (head * group + index % group) * head_size;
          const Sight sight{
              clip(prefix(row), 0, extent), extent, {masks.at(row), masks.at(row + 1)}};
          tile_queries[r] = {queries.at(row, column), y.at(row, column), sight};
        }
        attend_tile<T>({tile_queries, size_t(tiles.height(tile))}, pages, head_size, softmax,
                       tile == 0);
      }
    });
  });
}
