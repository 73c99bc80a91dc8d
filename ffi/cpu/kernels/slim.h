// bf16 weights in 12 bits, without loss. The format is described in jax_spec/kernels/slim.py.

enum class Slim : uint32_t {};

constexpr float kSmallest = 0x1p-15f;

// The high byte of the bf16 that a nibble stands for. Takes a number, or a vector of bytes.
template <class Bits>
INLINE constexpr Bits high_byte(Bits nibble) {
  return (nibble & 8) << 4 | 0x38 | (nibble & 7);
}

template <auto byte_at>
INLINE ByteVec constant_bytes() {
  static constexpr auto kBytes = [] {
    std::array<uint8_t, sizeof(ByteVec)> bytes;
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = byte_at(i);
    return bytes;
  }();
  return read<ByteVec>(kBytes.data());
}

// Within each 16 bytes, zips the first or last eight of two vectors. `unzip` undoes both.
template <int kLast>
INLINE ByteVec zip(ByteVec a, ByteVec b) {
  constexpr auto kSource = [](int i) {
    return i % 2 * 4 * kLanes + i / 16 * 16 + 8 * kLast + i % 16 / 2;
  };
  return shuffle(a, b, constant_bytes<kSource>());
}

template <int kOdd>
INLINE ByteVec unzip(ByteVec first, ByteVec last) {
  constexpr auto kSource = [](int i) {
    return i / 8 % 2 * 4 * kLanes + i / 16 * 16 + i % 8 * 2 + kOdd;
  };
  return shuffle(first, last, constant_bytes<kSource>());
}

// One of the four pairs of inputs in a group. On Zen 5, these shuffles and the 16-bit shift run
// beside the multiplies for free, while masking and rotating whole words would cost a quarter.
INLINE BitVec slim_pair(const Slim* group, int pair) {
  const ShortVec both = read<ShortVec>(group + 2 * kPanel);
  const ByteVec nibbles = ByteVec(pair < 2 ? both : both >> 4);
#ifdef ISA_HAS_DOT_PRODUCTS
  const ByteVec high = ByteVec(_mm512_maskz_permutexvar_epi8(
      -1, __m512i(nibbles), __m512i(constant_bytes<high_byte<int>>())));
#else
  const ByteVec high = high_byte(nibbles);
#endif
  const ByteVec low = read<ByteVec>(group + pair / 2 * kPanel);
  return BitVec(pair % 2 ? zip<1>(low, high) : zip<0>(low, high));
}

// Calls `visit(input, column, weight)` for the weights of one panel that its words cannot hold.
template <class Visit>
INLINE void for_each_stray(In<int32_t, 3> strays, int64_t panel, int64_t inputs, Visit visit) {
  for (int64_t i = 0; i < strays.shape[1] && within(strays(panel, i, 0), inputs * kPanel); ++i) {
    const int32_t place = strays(panel, i, 0);
    visit(place / (2 * kPanel) * 2 + place % 2, place / 2 % kPanel,
          std::bit_cast<float>(strays(panel, i, 1)));
  }
}

void slim(In<void, 4> panels, Out<uint32_t, 4> words, Out<float, 1> units, Out<int32_t, 3> strays,
          Out<bool, 1> fits) {
  constexpr int kVectors = kPanel / kLanes;
  parallel_for(panels.shape[0], [&](int64_t panel) {
    const uint16_t* weights = panels.as<const uint16_t>().at(panel);
    const int64_t steps = panels.shape[1], room = strays.shape[1];
    auto place = [](int64_t step, int v) { return 2 * (step * kPanel + v * kLanes); };

    ShortVec tops[kVectors] = {};  // each column's largest exponent
    auto raise = [&](int v, ShortVec exponents) {
      tops[v] = exponents > tops[v] ? exponents : tops[v];
    };
    for (int64_t step = 0; step < steps; ++step) {
      for (int v = 0; v < kVectors; ++v)
        raise(v, read<ShortVec>(weights + place(step, v)) & 0x7f80);
    }
    bool finite = true;
    for (int v = 0; v < kVectors; ++v) {
      raise(v, ShortVec(BitVec(tops[v]) << 16 | BitVec(tops[v]) >> 16));
      const Vec unit = Vec(BitVec(tops[v]) << 16);
      store(units.at(panel * kPanel + v * kLanes), unit);
      finite &= !lanes_at_least(unit, splat(kInfinity));
    }

    int64_t count = 0;
    for (int64_t i = 0; i < room; ++i) strays(panel, i, 0) = -1, strays(panel, i, 1) = 0;
    for (int64_t group = 0; group < steps / 4; ++group) {
      ByteVec pairs[4][kVectors];
      for (int pair = 0; pair < 4; ++pair) {
        for (int v = 0; v < kVectors; ++v) {
          const int64_t first = place(4 * group + pair, v);
          const ShortVec bits = read<ShortVec>(weights + first), exponent = bits & 0x7f80;
          const ShortVec held = ((tops[v] - exponent < 16 << 7) & (exponent > 0)) |
                                (((bits & 0x7fff) | tops[v]) == 0);
          const ShortVec scaled = (bits & ~0x7f80) | (exponent - tops[v] + 0x3f80);
          pairs[pair][v] = ByteVec(held ? scaled : 0x3800);
          if (!lanes_at_least(IntVec(held) != -1 ? splat(1) : Vec{}, splat(1))) continue;
          for (int lane = 0; lane < 2 * kLanes; ++lane) {
            if (held[lane] || count++ >= room) continue;
            strays(panel, count - 1, 0) = first + lane;
            strays(panel, count - 1, 1) = uint32_t{weights[first + lane]} << 16;
          }
        }
      }
      for (int v = 0; v < kVectors; ++v) {
        ByteVec planes[3] = {};
        for (int plane = 0; plane < 2; ++plane) {
          const ByteVec first = pairs[2 * plane][v], last = pairs[2 * plane + 1][v];
          const ByteVec high = unzip<1>(first, last);
          planes[plane] = unzip<0>(first, last);
          planes[2] |= ((high >> 4 & 8) | (high & 7)) << 4 * plane;
        }
        for (int i = 0; i < 3; ++i)
          std::memcpy(words.at(panel, group, i, v * kLanes), &planes[i], sizeof(Vec));
      }
    }
    fits(panel) = finite && count <= room;
  });
}
