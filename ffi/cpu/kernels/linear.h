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
void with_weight_type(Dtype dtype, Body body) {
  dtype == Dtype::kI8 ? body(int8_t{}) : with_type(dtype, body);
}

// What happens to a tile's sums on their way out.
struct Epilogue {
  Floats units, bias;
  In<float, 2> residual;
  Gate gate;
  float scale, cap;
  Out<float, 2> y;

  // When gated, a panel's first half is the gate and its second the value.
  void write(const float* sums, float row_unit, int64_t row, int64_t panel) const {
    const bool gated = gate != Gate::kNone;
    const int width = gated ? kHalf : kPanel;
    auto biased = [&](int i) {
      Vec sum = load(sums + i);
      if (units) {
        sum = __builtin_convertvector(IntVec(sum), Vec) * row_unit *
              load(units.at(panel * kPanel + i));
      }
      return bias ? sum + load(bias.at(panel * kPanel + i)) : sum;
    };
    for (int i = 0; i < width; i += kLanes) {
      const int64_t column = panel * width + i, left = y.shape[1] - column;
      Vec value = scale * (gated ? activate(gate, biased(i)) * biased(kHalf + i) : biased(i));
      if (cap > 0) value = soft_cap(value, cap);
      if (residual) value += load(residual.at(row, column), left);
      store(y.at(row, column), left, value);
    }
  }
};

template <class W>
void multiply_rows(In<float, 2> x, int64_t first_row, Tiling tiles, In<W, 4> panels,
                   const Epilogue& epilogue) {
  const int64_t inputs = panels.shape[1] * kDepth<W>, runs = inputs / kRun;
  Input<W>* packed = scratch<Input<W>, struct PackedRows>(tiles.rows * inputs);
  float* row_units = scratch<float, struct RowUnits>(tiles.rows);
  parallel_for(tiles.count, [&](int64_t tile) {
    const int64_t first = tiles.first(tile), height = tiles.height(tile);
    for (int64_t r = 0; r < height; ++r) {
      const float* row = x.at(first_row + first + r);
      row_units[first + r] = epilogue.units ? input_unit(row, x.shape[1]) : 1;
      pack_row<W>(packed + first * inputs, height, r, row, x.shape[1], 1 / row_units[first + r]);
    }
  });

  // A lone sweep fetches just ahead of itself. Several sweeps share the fetching of the next panel.
  constexpr int64_t kStep = kPanel * kDepth<W>, kStepBytes = kStep * sizeof(W);
  const int64_t distance =
      tiles.count == 1 && takes_one_sweep(tiles.rows) ? 16384 : panels.shape[1] * kStepBytes;
  parallel_for(panels.shape[0], [&](int64_t panel) {
    const W* start = panels.at(panel);
    Weights<W> weights{{start, start + kStep / 2},
                       kStep,
                       reinterpret_cast<const char*>(start) + distance,
                       round_up(ceil_div(kStepBytes, tiles.count), 2)};
    alignas(64) float sums[kTileRows][kPanel];
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      const int64_t first = tiles.first(tile), height = tiles.height(tile);
      multiply_tile<W, true>(packed + first * inputs, height, weights, runs, sums[0], kPanel);
      for (int64_t r = 0; r < height; ++r)
        epilogue.write(sums[r], row_units[first + r], first_row + first + r, panel);
    }
  });
}

void linear(In<float, 2> x, In<void, 4> panels, Floats units, Floats bias, In<float, 2> residual,
            int32_t live_rows, int32_t /*features*/, Gate gate, float scale, float cap,
            Out<float, 2> y) {
  constexpr int64_t kRowsPerSweep = 512;  // bounds the packed rows, which every panel reads again
  const int64_t rows = clip(live_rows, 0, x.shape[0]);
  with_weight_type(panels.dtype, [&]<class W>(W) {
    for (int64_t first = 0; first < rows; first += kRowsPerSweep) {
      multiply_rows<W>(x, first, {std::min(kRowsPerSweep, rows - first)}, panels.as<const W>(),
                       {units, bias, residual, gate, scale, cap, y});
    }
  });
}

void embed(In<void, 4> panels, Floats units, Ints tokens, int32_t live_rows, int32_t features,
           float scale, Out<float, 2> y) {
  with_weight_type(panels.dtype, [&]<class W>(W) {
    for_each_row(clip(live_rows, 0, y.shape[0]), features, [&](int64_t row) {
      const int64_t token = clip(tokens(row), 0, panels.shape[0] * kPanel - 1);
      const W* column = panels.as<const W>().at(token / kPanel, 0, token % kPanel);
      for (int64_t k = 0; k < features; k += kLanes) {
        W gathered[kLanes];
        for (int i = 0; i < kLanes; ++i) {
          gathered[i] = column[(k + i - i % kDepth<W>)*kPanel + i % kDepth<W>];
        }
        store(y.at(row, k), features - k, load(gathered) * (units ? units(token) : 1) * scale);
      }
    });
  });
}
