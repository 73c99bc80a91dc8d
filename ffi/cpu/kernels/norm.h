// RMS normalisation.

void normalize(const float* x, const float* scale, int64_t size, float eps, float* y) {
  Vec squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec v = load(x + i, size - i);
    squares = fma(v, v, squares);
  }
  const float inverse = 1 / std::sqrt(sum_lanes(squares) / size + eps);
  for (int64_t i = 0; i < size; i += kLanes) {
    store(y + i, size - i, load(x + i, size - i) * inverse * load(scale + i, size - i));
  }
}

void rms_norm(In<float, 2> x, Floats scale, Ints rows, In<float, 2> residual, int32_t live_rows,
              float eps, Out<float, 2> y) {
  for_each_row(clip(live_rows, 0, y.shape[0]), x.shape[1], [&](int64_t row) {
    const int64_t source = rows ? clip(rows(row), 0, x.shape[0] - 1) : row;
    normalize(x.at(source), scale.data, x.shape[1], eps, y.at(row));
    if (!residual) return;
    for (int64_t i = 0; i < y.shape[1]; ++i) y(row, i) += residual(row, i);
  });
}
