// Reductions over one row. Element i always lands in lane i % kLanes, which fixes the order of
// sums.

// NaN if the row holds one.
template <class T>
float row_max(const T* x, int64_t size) {
  Vec best[2] = {splat(-kInfinity), splat(-kInfinity)};
  IntVec unordered{};
  for (int64_t i = 0; i < size; i += 2 * kLanes) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const Vec v = load(x + i + half * kLanes, size - i - half * kLanes, -kInfinity);
      best[half] = max(v, best[half]);
      unordered |= v != v;
    }
  }
  const bool has_nan = lanes_at_least(Vec(unordered), Vec{}) != (1u << kLanes) - 1;
  return has_nan ? kNaN : max_lane(max(best[0], best[1]));
}

// The sum of exp(x - shift) over the elements that are at least `floor`.
template <class T>
float sum_exp(const T* x, int64_t size, float shift, float floor = -kInfinity) {
  Vec total{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec v = load(x + i, size - i, -kInfinity);
    total += v >= floor ? exp(v - shift) : Vec{};
  }
  return sum_lanes(total);
}

// Runs `body(row)` for each row, in tasks large enough to be worth a hand-over.
template <class Body>
void for_each_row(int64_t rows, int64_t width, const Body& body) {
  const int64_t per_task = ceil_div(16384, std::max<int64_t>(width, 1));
  parallel_for(ceil_div(rows, per_task), [&](int64_t task) {
    for (int64_t row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row)
      body(row);
  });
}

// Runs `body(i)` for each i that `wanted` accepts. One live row in a wide batch wakes no thread.
template <class Wanted, class Body>
void for_each_live(int64_t count, Wanted wanted, const Body& body) {
  int64_t* live = scratch<int64_t, Body>(count);
  int64_t live_count = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (wanted(i)) live[live_count++] = i;
  }
  parallel_for(live_count, [&](int64_t i) { body(live[i]); });
}

// Runs `body(i, row)` for each i whose entry of `rows` names a row of `logits`.
template <class Body>
void for_each_logits_row(In<void, 2> logits, Ints rows, const Body& body) {
  with_type(logits.dtype, [&]<class T>(T) {
    for_each_live(
        rows.shape[0], [&](int64_t i) { return within(rows(i), logits.shape[0]); },
        [&](int64_t i) { body(i, logits.as<const T>().at(rows(i))); });
  });
}
