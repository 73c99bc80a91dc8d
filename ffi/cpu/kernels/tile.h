// The one inner product of the project: a few rows times a panel of 32 columns.
//
// A panel is [inputs / depth][32][depth], where depth is 2 for bf16 and int8, and 1 otherwise. A
// slim one is [inputs / 8][3][32]. Each output is one chain of multiply-adds in input order, so its
// bits do not depend on the rows beside it.

constexpr int kTileRows = kAccumulators / (kLanes == 16 ? 2 : kHalf / kLanes);
constexpr int kRun = 16;  // inputs that one row stores consecutively in a tile

template <class W>
constexpr int kDepth = std::is_same_v<W, BF16> || std::is_same_v<W, int8_t> ? 2 : 1;
template <>
constexpr int kDepth<Slim> = 8;

// Elements from one column to the next, and from one group of `depth` inputs to the next.
template <class W>
constexpr int kColumn = std::is_same_v<W, Slim> ? 1 : kDepth<W>;
template <class W>
constexpr int kGroup = kPanel * (std::is_same_v<W, Slim> ? 3 : kDepth<W>);

// The inputs that a sweep takes between two prefetches.
template <class W>
constexpr int kFetchEvery = std::min(kDepth<W>, 2);

// How this instruction set multiplies by weights of type W: `kStep` inputs at a time.
template <class W>
struct Dot {
  using Input = float;
  static constexpr int kStep = 1;

  INLINE static void store_inputs(Input* to, Vec x) { store(to, round_to<W>(x)); }
  INLINE static Vec inputs(const Input* x) { return splat(*x); }
  INLINE static Vec add(Vec sum, Vec x, Vec w) { return fma(x, w, sum); }
  INLINE static Vec of_pairs(BitVec pairs, int input) {
    return Vec(input % 2 ? high_halves(pairs) : pairs << 16);
  }
  INLINE static Vec weights(const W* from, [[maybe_unused]] int input) {
    if constexpr (std::is_same_v<W, BF16>) {
      return of_pairs(read<BitVec>(from), input);
    } else {
      return load(from);
    }
  }
};

#ifdef ISA_HAS_DOT_PRODUCTS
template <>
struct Dot<BF16> {
  using Input = BF16;
  static constexpr int kStep = 2;

  INLINE static void store_inputs(Input* to, Vec x) { store(to, x); }
  INLINE static Vec inputs(const Input* x) { return Vec(read<uint32_t>(x) + BitVec{}); }
  INLINE static Vec add(Vec sum, Vec x, Vec w) {
    return _mm512_dpbf16_ps(sum, __m512bh(w), __m512bh(x));
  }
  INLINE static Vec of_pairs(BitVec pairs, int) { return Vec(pairs); }
  INLINE static Vec weights(const BF16* from, int) { return read<Vec>(from); }
};
#endif

template <>
struct Dot<Slim> : Dot<BF16> {
  INLINE static Vec weights(const Slim* from, int input) {
    return of_pairs(slim_pair(from, input / 2), input);
  }
};

// Inputs are int16 here, which spares the outliers that int8 would flatten. Sums are int32 bits.
template <>
struct Dot<int8_t> {
  using Input = int16_t;
  static constexpr int kStep = 2;

  INLINE static void store_inputs(Input* to, Vec x) {
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    const HalfVec integers = __builtin_convertvector(BitVec(x + 0x1.8p23f), HalfVec);
    std::memcpy(to, &integers, sizeof integers);
  }
  INLINE static Vec inputs(const Input* x) { return Vec(read<uint32_t>(x) + BitVec{}); }
  INLINE static Vec add(Vec sum, Vec x, Vec w) {
    return Vec(add_pair_products(IntVec(sum), IntVec(x), IntVec(w)));
  }
  INLINE static Vec weights(const int8_t* from, int) { return Vec(load_pairs(from)); }
};

template <class W>
using Input = typename Dot<W>::Input;

// A tile of `rows` rows is laid out as [inputs / kRun][rows][kRun].
INLINE int64_t place_in_tile(int64_t rows, int64_t row, int64_t input) {
  return (input / kRun * rows + row) * kRun + input % kRun;
}

template <class W>
INLINE void pack_row(Input<W>* tile, int64_t rows, int64_t row, const float* x, int64_t inputs,
                     float gain = 1) {
  for (int64_t k = 0; k < round_up(inputs, kRun); k += kLanes) {
    Dot<W>::store_inputs(tile + place_in_tile(rows, row, k), gain * load(x + k, inputs - k));
  }
}

// Where a tile's weights are. The halves of a panel may lie apart, as two blocks of keys do.
template <class W>
struct Weights {
  const W* halves[2];
  int64_t step;  // elements from one group of `depth` inputs to the next
  // Memory to fetch meanwhile, a little per step: a burst would stall the loads behind it.
  uintptr_t upcoming[2];
  int64_t upcoming_step;
};

template <class W, int kRows, int kHalves>
void multiply_halves(const Input<W>* x, Weights<W>& weights, int first_half, int64_t runs, float* y,
                     int64_t y_stride) {
  constexpr int kPerHalf = kHalf / kLanes, kVectors = kHalves * kPerHalf;
  Vec sums[kRows][kVectors];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec{};
  }
  const W* from[2] = {weights.halves[first_half], weights.halves[1]};
  uintptr_t upcoming[2] = {weights.upcoming[0], weights.upcoming[1]};
  const int64_t step = weights.step, upcoming_step = weights.upcoming_step * kHalves / 2;
  for (const Input<W>* end = x + runs * kRows * kRun; x < end; x += kRows * kRun) {
    _Pragma("GCC unroll 2") for (int k = 0; k < kRun; k += kDepth<W>) {
      UNROLL for (int part = 0; part < kDepth<W>; part += Dot<W>::kStep) {
        if (part % kFetchEvery<W> == 0) {
          UNROLL for (uintptr_t& address : upcoming) {
            prefetch(reinterpret_cast<const void*>(address));
            address += upcoming_step;
          }
        }
        Vec w[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) {
          w[v] = Dot<W>::weights(from[v / kPerHalf] + v % kPerHalf * kLanes * kColumn<W>, part);
        }
        UNROLL for (int r = 0; r < kRows; ++r) {
          const Vec input = Dot<W>::inputs(x + r * kRun + k + part);
          UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
              Dot<W>::add(sums[r][v], input, w[v]);
        }
        // Else the compiler keeps the words for the next part, and spills a sum to make room.
        if (kAccumulators < 24 && Dot<W>::kStep < kDepth<W>) asm volatile("" : "+r"(from[0]));
      }
      from[0] += step, from[1] += step;
    }
  }
  std::ranges::copy(upcoming, weights.upcoming);
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) store(y + r * y_stride + v * kLanes, sums[r][v]);
  }
}

// Whether the registers hold sums and weights for both halves at once.
constexpr bool takes_one_sweep(int64_t rows) {
  return kLanes == 16 || rows * kPanel / kLanes <= kAccumulators * 2 / 3;
}

// y[rows][kPanel] = x · weights.
template <class W>
void multiply_tile(const Input<W>* x, int64_t rows, Weights<W>& weights, int64_t runs, float* y,
                   int64_t y_stride) {
  with_constant<kTileRows>(rows, [&](auto constant) {
    constexpr int kRows = constant;
    if constexpr (takes_one_sweep(kRows)) {
      multiply_halves<W, kRows, 2>(x, weights, 0, runs, y, y_stride);
    } else {
      multiply_halves<W, kRows, 1>(x, weights, 0, runs, y, y_stride);
      multiply_halves<W, kRows, 1>(x, weights, 1, runs, y + kHalf, y_stride);
    }
  });
}

// Rows cut into tiles of nearly equal height, since a short last tile would run slowly.
struct Tiling {
  int64_t rows, count = ceil_div(rows, kTileRows);

  int64_t first(int64_t tile) const { return rows * tile / count; }
  int64_t height(int64_t tile) const { return first(tile + 1) - first(tile); }

  // Calls `body(first row, height)` for each tile.
  template <class Body>
  INLINE void for_each(Body body) const {
    for (int64_t tile = 0, begin = 0, end; tile < count; ++tile, begin = end) {
      end = first(tile + 1);
      body(begin, end - begin);
    }
  }
};
