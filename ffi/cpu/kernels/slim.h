// bf16 weights in 12 bits, without loss. The format is described in jax_spec/kernels/slim.py.

enum class Slim : uint32_t {};

constexpr uint32_t kSpareBits = 0x78007800;  // the top four exponent bits of both halves of a word
constexpr uint32_t kSmallestPair = 0x38003800;
constexpr float kSmallest = 0x1p-15f;

// `Bits` is uint32_t or a vector of them.
template <class Bits, class Spare>
INLINE Bits with_spare_bits(Bits word, Spare spare) {
  return word ^ ((word ^ spare) & kSpareBits);
}

template <class Bits>
INLINE Bits rotate_left(Bits word, int by) {
  return word << by | word >> (32 - by);
}

// One of the four pairs of bf16 that a column's three words hold.
template <class Bits>
INLINE Bits slim_pair(const Slim* words, int pair) {
  Bits bits = read<Bits>(words + std::min(pair, 2) * kPanel);
  if (pair == 3) {
    bits = with_spare_bits(rotate_left(bits, 4), read<Bits>(words + kPanel));
    bits = rotate_left(with_spare_bits(rotate_left(bits, 4), read<Bits>(words)), 4);
  }
  return with_spare_bits(bits, kSmallestPair);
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
  using Halves = int16_t __attribute__((vector_size(4 * kLanes)));
  constexpr int kVectors = kPanel / kLanes;
  parallel_for(panels.shape[0], [&](int64_t panel) {
    const uint16_t* weights = panels.as<const uint16_t>().at(panel);
    const int64_t steps = panels.shape[1], room = strays.shape[1];
    auto place = [](int64_t step, int v) { return 2 * (step * kPanel + v * kLanes); };

    Halves tops[kVectors] = {};  // each column's largest exponent
    auto raise = [&](int v, Halves exponents) {
      tops[v] = exponents > tops[v] ? exponents : tops[v];
    };
    for (int64_t step = 0; step < steps; ++step) {
      for (int v = 0; v < kVectors; ++v) raise(v, read<Halves>(weights + place(step, v)) & 0x7f80);
    }
    bool finite = true;
    for (int v = 0; v < kVectors; ++v) {
      raise(v, Halves(rotate_left(BitVec(tops[v]), 16)));
      const Vec unit = Vec(BitVec(tops[v]) << 16);
      store(units.at(panel * kPanel + v * kLanes), unit);
      finite &= !lanes_at_least(unit, splat(kInfinity));
    }

    int64_t count = 0;
    for (int64_t i = 0; i < room; ++i) strays(panel, i, 0) = -1, strays(panel, i, 1) = 0;
    for (int64_t group = 0; group < steps / 4; ++group) {
      BitVec pairs[4][kVectors];
      for (int pair = 0; pair < 4; ++pair) {
        for (int v = 0; v < kVectors; ++v) {
          const int64_t first = place(4 * group + pair, v);
          const Halves bits = read<Halves>(weights + first), exponent = bits & 0x7f80;
          const Halves held = ((tops[v] - exponent < 16 << 7) & (exponent > 0)) |
                              (((bits & 0x7fff) | tops[v]) == 0);
          const Halves scaled = (bits & ~0x7f80) | (exponent - tops[v] + 0x3f80);
          pairs[pair][v] = BitVec(held ? scaled : Halves(kSmallestPair + BitVec{}));
          if (!lanes_at_least(IntVec(held) != -1 ? splat(1) : Vec{}, splat(1))) continue;
          for (int lane = 0; lane < 2 * kLanes; ++lane) {
            if (held[lane] || count++ >= room) continue;
            strays(panel, count - 1, 0) = first + lane;
            strays(panel, count - 1, 1) = uint32_t{weights[first + lane]} << 16;
          }
        }
      }
      for (int word = 0; word < 3; ++word) {
        for (int v = 0; v < kVectors; ++v) {
          const BitVec both =
              with_spare_bits(pairs[word][v], rotate_left(pairs[3][v], 28 - 4 * word));
          std::memcpy(words.at(panel, group, word, v * kLanes), &both, sizeof both);
        }
      }
    }
    fits(panel) = finite && count <= room;
  });
}
