// Rotates queries and keys, and writes keys and values to their pages.
//
// Keys are [layers, blocks, heads * width / depth, 16, depth], so that a block's keys of one head
// form half a panel. Values are [layers, blocks, heads, 16, width]. `width` is the head size,
// rounded up to 16.

constexpr int kBlock = kHalf;

void rotate(const float* x, const float* cos, const float* sin, int64_t half, float* y) {
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    const Vec a = load(x + i, left), b = load(x + half + i, left);
    const Vec c = load(cos + i, left), s = load(sin + i, left);
    store(y + i, left, a * c - b * s);
    store(y + half + i, left, b * c + a * s);
  }
}

template <class T>
void write_key(const float* key, int64_t size, T* column) {
  for (int64_t d = 0; d < round_up(size, kRun); d += kLanes) {
    T rounded[kLanes];
    store(rounded, load(key + d, size - d));
    UNROLL for (int i = 0; i < kLanes; i += kDepth<T>) {
      std::memcpy(column + (d + i) * kBlock, rounded + i, kDepth<T> * sizeof(T));
    }
  }
}

void append_kv(In<void, 5>, In<void, 5>, In<float, 2> qkv, In<float, 3> rotations, Ints cells,
               In<float, 2> head_norms, int32_t layer, int32_t q_heads, float eps,
               Out<void, 5> keys, Out<void, 5> values, Out<float, 2> queries) {
  const int64_t kv_heads = values.shape[2], width = values.shape[4];
  const int64_t half = rotations.shape[2], size = 2 * half;
  if (!within(layer, values.shape[0])) throw std::invalid_argument("the cache has no such layer");
  int64_t rows = cells.shape[0];
  while (rows > 0 && cells(rows - 1) < 0) --rows;

  with_type(keys.dtype, [&]<class T>(T) {
    for_each_row(rows, qkv.shape[1], [&](int64_t row) {
      auto prepare = [&](int64_t head, float* y) {
        const float* x = qkv.at(row, head * size);
        if (head_norms) normalize(x, head_norms.at(head >= q_heads), size, eps, y);
        rotate(head_norms ? y : x, rotations.at(row, 0), rotations.at(row, 1), half, y);
      };
      for (int64_t head = 0; head < q_heads; ++head) prepare(head, queries.at(row, head * size));
      if (!within(cells(row), values.shape[1] * kBlock)) return;
      const int64_t block = cells(row) / kBlock, offset = cells(row) % kBlock;
      float* key = scratch<float, struct RotatedKey>(size);
      for (int64_t head = 0; head < kv_heads; ++head) {
        prepare(q_heads + head, key);
        write_key(key, size, keys.as<T>().at(layer, block, head * width / kDepth<T>, offset));
        const float* value = qkv.at(row, (q_heads + kv_heads + head) * size);
        T* cell = values.as<T>().at(layer, block, head, offset);
        for (int64_t d = 0; d < width; d += kLanes) store(cell + d, load(value + d, size - d));
      }
    });
  });
}
