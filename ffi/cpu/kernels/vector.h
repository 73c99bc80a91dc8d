// The vector abstraction: all that the kernels know about an instruction set.

#define INLINE [[gnu::always_inline]] inline
#define UNROLL _Pragma("GCC unroll 32")

constexpr int kLanes = ISA_LANES;
#if ISA_LANES == 16 || defined(__aarch64__)
constexpr int kAccumulators = 24;  // of 32 registers
#else
constexpr int kAccumulators = 12;  // of 16
#endif
constexpr int kPanel = 32, kHalf = 16;  // the outputs that the GEMM computes in one sweep
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using BitVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using ShortVec = int16_t __attribute__((vector_size(4 * kLanes)));
using ByteVec = uint8_t __attribute__((vector_size(4 * kLanes)));
using HalfVec = uint16_t __attribute__((vector_size(2 * kLanes)));

enum class BF16 : uint16_t {};
enum class F16 : uint16_t {};

// Calls `body` with a value of the C++ type that stands for `dtype`.
template <class Body>
void with_type(Dtype dtype, Body body) {
  dtype == Dtype::kF32 ? body(float{}) : dtype == Dtype::kF16 ? body(F16{}) : body(BF16{});
}

// Calls `body` with `n`, which is 1 to kMost, as a compile-time constant.
template <int kMost, class Body>
INLINE void with_constant(int64_t n, Body body) {
  if constexpr (kMost > 1) {
    if (n < kMost) return with_constant<kMost - 1>(n, body);
  }
  body(std::integral_constant<int, kMost>{});
}

// This thread's reusable buffer for one purpose, aligned to a cache line.
template <class T, class Purpose>
T* scratch(int64_t size) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  const size_t needed = ceil_div(size * sizeof(T), sizeof(Line));
  if (lines.size() < needed) lines.resize(needed);
  return reinterpret_cast<T*>(lines.data());
}

template <class V>
INLINE V read(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

INLINE IntVec lane_ids() {
  static constexpr int32_t kIds[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<IntVec>(kIds);
}

#if ISA_LANES == 16
INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE uint32_t lanes_at_least(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
INLINE BitVec widen(HalfVec v) { return BitVec(_mm512_maskz_cvtepu16_epi32(-1, __m256i(v))); }
INLINE Vec from_f16(HalfVec v) { return _mm512_maskz_cvtph_ps(-1, __m256i(v)); }
INLINE HalfVec to_f16(Vec v) { return HalfVec(_mm512_maskz_cvtps_ph(-1, v, 0)); }
#elif ISA_LANES == 8
INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE uint32_t lanes_at_least(Vec a, Vec b) { return _mm256_movemask_ps(Vec(a >= b)); }
INLINE BitVec widen(HalfVec v) { return BitVec(_mm256_cvtepu16_epi32(__m128i(v))); }
INLINE Vec from_f16(HalfVec v) { return _mm256_cvtph_ps(__m128i(v)); }
INLINE HalfVec to_f16(Vec v) { return HalfVec(_mm256_cvtps_ph(v, 0)); }
#else
INLINE Vec fma(Vec a, Vec b, Vec c) {
#ifdef __aarch64__
  return Vec{std::fma(a[0], b[0], c[0]), std::fma(a[1], b[1], c[1]), std::fma(a[2], b[2], c[2]),
             std::fma(a[3], b[3], c[3])};
#else
  return a * b + c;
#endif
}

INLINE uint32_t lanes_at_least(Vec a, Vec b) {
  const IntVec bits = (a >= b) & IntVec{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}

INLINE BitVec widen(HalfVec v) { return __builtin_convertvector(v, BitVec); }

// Both conversions keep clear of f32 denormals, which handlers flush to zero.
INLINE Vec from_f16(HalfVec v) {
  const BitVec bits = widen(v), magnitude = bits & 0x7fff;
  const BitVec normal = (magnitude << 13) + (112 << 23);
  const BitVec subnormal = BitVec(__builtin_convertvector(IntVec(magnitude), Vec) * 0x1p-24f);
  const BitVec finite = magnitude < 0x400 ? subnormal : normal;
  return Vec((magnitude < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x8000) << 16);
}

INLINE HalfVec to_f16(Vec v) {
  const BitVec magnitude = BitVec(v) & 0x7fffffff;
  const BitVec normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const BitVec subnormal = BitVec(Vec(magnitude) + 0.5f) - BitVec(splat(0.5f));
  const BitVec special = 0x7c00 | (BitVec(v != v) & 0x200);
  const BitVec finite = Vec(magnitude) < 0x1p-14f ? subnormal : normal;
  const BitVec bits = (Vec(magnitude) < 65536.0f ? finite : special) | (BitVec(v) >> 31 << 15);
  return __builtin_convertvector(bits, HalfVec);
}
#endif

INLINE BitVec high_halves(BitVec words) {
#if ISA_LANES == 8
  // With the mask in a register, the GEMM's tile would no longer fit AVX2's sixteen.
  static constexpr BitVec kMask = BitVec{} + 0xffff0000;
  asm("vpand %1, %0, %0" : "+x"(words) : "m"(kMask));
  return words;
#else
  return words & 0xffff0000;
#endif
}

// sum + a.low * b.low + a.high * b.high, for words that each hold two int16.
INLINE IntVec add_pair_products(IntVec sum, IntVec a, IntVec b) {
#ifdef ISA_HAS_DOT_PRODUCTS
  return IntVec(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#elif ISA_LANES == 16
  return sum + IntVec(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif ISA_LANES == 8
  return sum + IntVec(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
  return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

// Pairs of int8, as words that each hold two int16.
INLINE IntVec load_pairs(const int8_t* from) {
#if ISA_LANES == 16
  return IntVec(_mm512_maskz_cvtepi8_epi16(-1, read<__m256i>(from)));
#elif ISA_LANES == 8
  return IntVec(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#else
  using Bytes = int8_t __attribute__((vector_size(8)));
  using Shorts = int16_t __attribute__((vector_size(16)));
  return IntVec(__builtin_convertvector(read<Bytes>(from), Shorts));
#endif
}

INLINE HalfVec to_bf16(Vec v) {
  const BitVec bits = BitVec(v), nearest_even = bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector((v == v ? nearest_even : bits | 0x400000) >> 16, HalfVec);
}

INLINE Vec load(const float* from) { return read<Vec>(from); }
INLINE Vec load(const F16* from) { return from_f16(read<HalfVec>(from)); }
INLINE Vec load(const BF16* from) { return Vec(widen(read<HalfVec>(from)) << 16); }

INLINE float to_float(float x) { return x; }
INLINE float to_float(int8_t x) { return x; }
INLINE float to_float(F16 x) { return from_f16(uint16_t(x) + HalfVec{})[0]; }
INLINE float to_float(BF16 x) { return std::bit_cast<float>(uint32_t(x) << 16); }

template <class T>
INLINE void store(T* to, Vec v) {
  if constexpr (std::is_same_v<T, float>) {
    std::memcpy(to, &v, sizeof v);
  } else {
    const HalfVec halves = std::is_same_v<T, F16> ? to_f16(v) : to_bf16(v);
    std::memcpy(to, &halves, sizeof halves);
  }
}

// The nearest values that a `T` can hold.
template <class T>
INLINE Vec round_to(Vec v) {
  T rounded[kLanes];
  store(rounded, v);
  return load(rounded);
}

// Reads only the `count` elements that remain of an array, and fills the other lanes.
template <class T>
INLINE Vec load(const T* from, int64_t count, float fill = 0) {
  if (count >= kLanes) [[likely]]
    return load(from);
  T padded[kLanes];
  store(padded, splat(fill));
  if (count > 0) std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
INLINE void store(T* to, int64_t count, Vec v) {
  if (count >= kLanes) [[likely]]
    return store(to, v);
  T padded[kLanes];
  store(padded, v);
  if (count > 0) std::memcpy(to, padded, count * sizeof(T));
}

// Lane i of the result is lane `sources[i]` of `a` and `b`, laid end to end.
template <class V, class Indices>
INLINE V shuffle(V a, V b, Indices sources) {
#ifdef __clang__
  constexpr int kCount = sizeof a / sizeof a[0];
  V picked;
  _Pragma("unroll") for (int i = 0; i < kCount; ++i) picked[i] =
      (sources[i] < kCount ? a : b)[sources[i] % kCount];
  return picked;
#else
  return __builtin_shuffle(a, b, sources);
#endif
}

INLINE float sum_lanes(Vec v) {
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) v += shuffle(v, v, lane_ids() ^ half);
  return v[0];
}

INLINE float max_lane(Vec v) {
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) v =
      max(shuffle(v, v, lane_ids() ^ half), v);
  return v[0];
}

// Within 2 ulp. Gives 0 below -87, saturates above 88, and passes NaN on.
INLINE Vec exp(Vec x) {
  const Vec bounded = min(splat(88), x);
  const Vec magic = splat(0x1.8p23f);  // adding it rounds to an integer, kept in the low bits
  const Vec shifted = fma(bounded, splat(1.44269504f), magic), n = shifted - magic;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
  Vec series = splat(1.0f / 5040);
  UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(term));
  }
  return x < -87.0f ? Vec{} : series * Vec((BitVec(shifted) + 127) << 23);
}

// cap * tanh(x / cap). Near 0 a series takes over, where the quotient would cancel.
INLINE Vec soft_cap(Vec x, float cap) {
  const Vec t = x / cap, square = t * t;
  Vec series = splat(62.0f / 2835);
  UNROLL for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) {
    series = fma(series, square, splat(term));
  }
  return cap * (square < 0.0625f ? t * series : 1.0f - 2.0f / (exp(2.0f * t) + 1.0f));
}
