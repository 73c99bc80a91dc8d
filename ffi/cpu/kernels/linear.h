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
  INLINE void write(const float* sums, float row_unit, int64_t row, int64_t panel) const {
    Vec values[kPanel / kLanes];
    UNROLL for (int v = 0; v < kPanel / kLanes; ++v) {
      const int64_t output = panel * kPanel + v * kLanes;
      values[v] = load(sums + v * kLanes);
      if (units) {
        values[v] =
            __builtin_convertvector(IntVec(values[v]), Vec) * row_unit * load(units.at(output));
      }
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

// Multiplies packed rows by one panel, and calls `emit(row, sums)` for each.
template <class W, class Emit>
void multiply_panel(const Input<W>* packed, Tiling tiles, const W* panel, int64_t inputs,
                    Emit emit) {
  // A lone sweep fetches just ahead of itself. Several sweeps share the fetching of the next panel.
  constexpr int64_t kStep = kPanel * kDepth<W>;
  const bool lone = tiles.count == 1 && takes_one_sweep(tiles.rows);
  Weights<W> weights{
      {panel, panel + kStep / 2},
      kStep,
      reinterpret_cast<const char*>(panel) + (lone ? 8192 : inputs * kPanel * sizeof(W)),
      round_up(ceil_div(kStep * sizeof(W), tiles.count), 2)};
  alignas(64) float sums[kTileRows][kPanel];
  for (int64_t tile = 0, first = 0; tile < tiles.count; ++tile) {
    const int64_t height = tiles.first(tile + 1) - first;
    multiply_tile<W, true>(packed + first * inputs, height, weights, inputs / kRun, sums[0],
                           kPanel);
    for (int64_t r = 0; r < height; ++r) emit(first++, sums[r]);
  }
}

template <class W>
void multiply_rows(In<float, 2> x, int64_t first_row, Tiling tiles, In<W, 4> panels,
                   const Epilogue& epilogue) {
  const int64_t inputs = panels.shape[1] * kDepth<W>;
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
  parallel_for(panels.shape[0], [&](int64_t panel) {
    multiply_panel(packed, tiles, panels.at(panel), inputs, [&](int64_t row, const float* sums) {
      epilogue.write(sums, row_units[row], first_row + row, panel);
    });
  });
}

void linear(In<float, 2> x, In<void, 4> panels, Floats units, Floats bias, In<float, 2> residual,
            int32_t live_rows, int32_t /*features*/, Gate gate, float scale, float cap,
            Out<float, 2> y) {
  constexpr int64_t kRowsPerSweep = 512;  // bounds the packed rows, which every panel reads again
  const int64_t rows = clip(live_rows, 0, x.shape[0]);
  expect_to_fill(y.data, rows * y.shape[1] * sizeof(float));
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
