// The prepacked GEMM, and the embedding lookup in the same panels.

// GELU's tanh form is x * sigmoid(a cubic in x), as SiLU is x * sigmoid(x).
INLINE Vec activate(Gate gate, Vec x) {
  const Vec logit = gate == Gate::kGelu ? x * (1.59576912f + 0.0713548163f * x * x) : x;
  return x / (1.0f + exp(-logit));
}

// The value of 1 in a row's int16 form: as fine as neither int16 nor an int32 sum can overflow.
float input_unit(const float* x, int64_t size) {
  Vec peak = splat(1e-30f), total{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec v = load(x + i, size - i), magnitude = max(v, -v);
    peak = max(magnitude, peak), total += magnitude;
  }
  return std::max(max_lane(peak) / 32767, sum_lanes(total) * 0x1p-23f);
}

template <class Body>
void with_exact_weight_type(Dtype dtype, Body body) {
  dtype == Dtype::kU32 ? body(Slim{}) : with_type(dtype, body);
}

template <class Body>
void with_weight_type(Dtype dtype, Body body) {
  dtype == Dtype::kI8 ? body(int8_t{}) : with_exact_weight_type(dtype, body);
}

// What happens to a tile's sums on their way out.
struct Epilogue {
  Floats bias;
  In<float, 2> residual;
  Gate gate;
  float scale, cap;
  Out<float, 2> y;

  // When gated, a panel's first half is the gate and its second the value.
  INLINE void write(const float* sums, int64_t row, int64_t panel) const {
    Vec values[kPanel / kLanes];
    UNROLL for (int v = 0; v < kPanel / kLanes; ++v) {
      const int64_t output = panel * kPanel + v * kLanes;
      values[v] = load(sums + v * kLanes);
      if (bias) values[v] += load(bias.at(output));
    }
    auto finish = [&](Vec value, int64_t column) {
      value = cap > 0 ? soft_cap(scale * value, cap) : scale * value;
      if (residual) value += load(residual.at(row, column), y.shape[1] - column);
      store(y.at(row, column), y.shape[1] - column, value);
    };
    if (gate == Gate::kNone) {
      for (int v = 0; v < kPanel / kLanes; ++v) finish(values[v], panel * kPanel + v * kLanes);
    } else {
      for (int v = 0; v < kHalf / kLanes; ++v) {
        finish(activate(gate, values[v]) * values[kHalf / kLanes + v], panel * kHalf + v * kLanes);
      }
    }
  }
};

template <class W>
struct Matrix {
  In<W, 4> panels;
  Floats units;           // of int8 and slim panels
  In<int32_t, 3> strays;  // of slim panels
  int64_t inputs = panels.shape[1] * kDepth<W>;

  // Multiplies packed rows by one panel, and calls `emit(row, sums)` for each.
  template <class Emit>
  void multiply(int64_t panel, const Input<W>* packed, Tiling tiles, const float* row_units,
                Emit emit) const {
    // A lone sweep fetches just ahead of itself. Several share the fetching of the next panel.
    constexpr int64_t kFetched = kGroup<W> * sizeof(W) * kFetchEvery<W> / kDepth<W>;
    const bool lone = tiles.count == 1 && takes_one_sweep(tiles.rows);
    const W* start = panels.at(panel);
    const uintptr_t ahead = lone ? uintptr_t(start) + 8192 : uintptr_t(panels.at(panel + 1));
    Weights<W> weights{{start, start + kHalf * kColumn<W>},
                       kGroup<W>,
                       {ahead, ahead + 64},
                       round_up(ceil_div(kFetched, tiles.count), 2)};
    // These would keep the first sums waiting for memory.
    if (units) prefetch(units.at(panel * kPanel)), prefetch(units.at(panel * kPanel + kHalf));
    if (strays) prefetch(strays.at(panel));

    alignas(64) float sums[kTileRows][kPanel];
    tiles.for_each([&](int64_t first, int64_t height) {
      const Input<W>* tile = packed + first * inputs;
      multiply_tile<W>(tile, height, weights, inputs / kRun, sums[0], kPanel);
      if (units) restore(sums, panel, tile, height, row_units ? row_units + first : nullptr);
      for (int64_t r = 0; r < height; ++r) emit(first + r, sums[r]);
    });
  }

  // Brings one tile's sums from the units of its rows and columns to true values.
  INLINE void restore(float (*sums)[kPanel], int64_t panel, const Input<W>* tile, int64_t rows,
                      const float* row_units) const {
    const float* unit = units.at(panel * kPanel);
    for (int64_t r = 0; r < rows; ++r) {
      UNROLL for (int i = 0; i < kPanel; i += kLanes) {
        Vec sum = load(sums[r] + i);
        if (std::is_same_v<W, int8_t>)
          sum = __builtin_convertvector(IntVec(sum), Vec) * row_units[r];
        store(sums[r] + i, sum * load(unit + i));
      }
    }
    if constexpr (std::is_same_v<W, Slim>) {
      for_each_stray(strays, panel, inputs, [&](int64_t input, int64_t column, float weight) {
        const float missing = weight - kSmallest * unit[column];
        const Input<W>* x = tile + place_in_tile(rows, 0, input);
        for (int64_t r = 0; r < rows; ++r) sums[r][column] += to_float(x[r * kRun]) * missing;
      });
    }
  }
};

template <class W>
void multiply_rows(In<float, 2> x, int64_t first_row, Tiling tiles, const Matrix<W>& matrix,
                   const Epilogue& epilogue) {
  const int64_t inputs = matrix.inputs, panels = matrix.panels.shape[0];
  Input<W>* packed = scratch<Input<W>, struct PackedRows>(tiles.rows * inputs);
  float* row_units = scratch<float, struct RowUnits>(tiles.rows);
  parallel_for(tiles.count, [&](int64_t tile) {
    const int64_t first = tiles.first(tile), height = tiles.height(tile);
    for (int64_t r = 0; r < height; ++r) {
      const float* row = x.at(first_row + first + r);
      row_units[first + r] = std::is_same_v<W, int8_t> ? input_unit(row, x.shape[1]) : 1;
      pack_row<W>(packed + first * inputs, height, r, row, x.shape[1], 1 / row_units[first + r]);
    }
  });
  auto multiply = [&](int64_t panel) {
    matrix.multiply(panel, packed, tiles, row_units, [&](int64_t row, const float* sums) {
      epilogue.write(sums, first_row + row, panel);
    });
  };
  parallel_for(panels, multiply,
               {uintptr_t(matrix.panels.data), uintptr_t(matrix.panels.at(panels))});
}

void linear(In<float, 2> x, In<void, 4> panels, Floats units, In<int32_t, 3> strays, Floats bias,
            In<float, 2> residual, int32_t live_rows, int32_t /*features*/, Gate gate, float scale,
            float cap, Out<float, 2> y) {
  constexpr int64_t kRowsPerSweep = 512;  // bounds the packed rows, which every panel reads again
  const int64_t rows = clip(live_rows, 0, x.shape[0]);
  expect_to_fill(y.data, rows * y.shape[1] * sizeof(float));
  with_weight_type(panels.dtype, [&]<class W>(W) {
    for (int64_t first = 0; first < rows; first += kRowsPerSweep) {
      multiply_rows<W>(x, first, {std::min(kRowsPerSweep, rows - first)},
                       {panels.as<const W>(), units, strays},
                       {bias, residual, gate, scale, cap, y});
    }
  });
}

template <class W>
INLINE float weight_at(const W* panel, int64_t input, int64_t column) {
  const W* group = panel + input / kDepth<W> * kGroup<W>;
  if constexpr (std::is_same_v<W, Slim>) {
    const BitVec pairs = slim_pair(group + column / kLanes * kLanes, input % 8 / 2);
    return to_float(BF16(pairs[column % kLanes] >> input % 2 * 16));
  } else {
    return to_float(group[column * kDepth<W> + input % kDepth<W>]);
  }
}

void embed(In<void, 4> panels, Floats units, In<int32_t, 3> strays, Ints tokens, int32_t live_rows,
           int32_t features, float scale, Out<float, 2> y) {
  with_weight_type(panels.dtype, [&]<class W>(W) {
    for_each_row(clip(live_rows, 0, y.shape[0]), 4 * features, [&](int64_t row) {
      const int64_t token = clip(tokens(row), 0, panels.shape[0] * kPanel - 1);
      const W* panel = panels.as<const W>().at(token / kPanel);
      const float unit = units ? units(token) : 1;
      for (int64_t k = 0; k < features; ++k)
        y(row, k) = weight_at(panel, k, token % kPanel) * unit * scale;
      for_each_stray(strays, token / kPanel, round_up(features, kRun),
                     [&](int64_t k, int64_t own, float weight) {
                       if (own == token % kPanel && k < features) y(row, k) = weight * scale;
                     });
    });
  });
}
