// Mixtures of experts: the router's choice, the grouped GEMM, and the weighted sum.

void choose_experts(In<float, 2> logits, int32_t live_rows, int32_t k, bool renormalize,
                    Out<int32_t, 2> chosen, Out<float, 2> gates) {
  const int64_t experts = logits.shape[1];
  std::fill_n(chosen.data, chosen.shape[0] * k, -1);
  for_each_row(clip(live_rows, 0, logits.shape[0]), 16 * experts, [&](int64_t row) {
    std::fill_n(gates.at(row), k, -kInfinity);
    best_first(logits.at(row), experts, k, gates.at(row), chosen.at(row));
    const float peak = row_max(logits.at(row), experts);
    const float total =
        renormalize ? sum_exp(gates.at(row), k, peak) : sum_exp(logits.at(row), experts, peak);
    for (int64_t j = 0; j < k; j += kLanes) {
      store(gates.at(row, j), k - j, exp(load(gates.at(row, j), k - j) - peak) / total);
    }
  });
}

// The (row, choice) entries that each busy group serves.
struct Grouping {
  struct Group {
    int64_t index, first;
    Tiling tiles;
  };
  std::vector<int64_t> entries;
  std::vector<Group> busy;

  Grouping(std::span<const int32_t> groups, int64_t count) : entries(groups.size()) {
    std::vector<int64_t> next(count + 1);
    for (const int32_t group : groups) {
      if (within(group, count)) ++next[group + 1];
    }
    for (int64_t group = 0; group < count; ++group) {
      if (next[group + 1]) busy.push_back({group, next[group], {next[group + 1]}});
      next[group + 1] += next[group];
    }
    for (size_t entry = 0; entry < groups.size(); ++entry) {
      if (within(groups[entry], count)) entries[next[groups[entry]]++] = entry;
    }
  }
};

// Merges the first two axes.
template <class T, int Rank>
Array<T, Rank - 1> end_to_end(Array<T, Rank> stack) {
  Array<T, Rank - 1> merged{stack.data, {stack.shape[0] * stack.shape[1]}, stack.dtype};
  std::copy_n(stack.shape + 2, Rank - 2, merged.shape + 1);
  return merged;
}

void grouped_linear(In<float, 3> x, In<void, 5> panels, In<float, 2> units, In<int32_t, 4> strays,
                    In<int32_t, 2> groups, int32_t live_rows, int32_t features, Gate gate,
                    Out<float, 3> y) {
  const int64_t k = groups.shape[1], count = clip(live_rows, 0, x.shape[0]) * k;
  const Grouping grouping({groups.data, size_t(count)}, panels.shape[0]);
  const Epilogue epilogue{{}, {}, gate, 1, 0, {y.data, {count, features}}};
  for (int64_t entry = 0; entry < count; ++entry) {
    if (!within(groups.data[entry], panels.shape[0]))
      std::fill_n(epilogue.y.at(entry), features, 0.0f);
  }

  with_exact_weight_type(panels.dtype, [&]<class W>(W) {
    const Matrix<W> stack{end_to_end(panels.as<const W>()), end_to_end(units), end_to_end(strays)};
    const int64_t inputs = stack.inputs, per_group = panels.shape[1];
    Input<W>* packed = scratch<Input<W>, struct GroupedRows>(count * inputs);
    for_each_row(grouping.busy.size(), count * inputs / (grouping.busy.size() + 1), [&](int64_t i) {
      grouping.busy[i].tiles.for_each([&](int64_t offset, int64_t height) {
        const int64_t first = grouping.busy[i].first + offset;
        for (int64_t r = 0; r < height; ++r) {
          const int64_t entry = grouping.entries[first + r];
          pack_row<W>(packed + first * inputs, height, r, x.at(entry / k, entry % k % x.shape[1]),
                      x.shape[2]);
        }
      });
    });
    parallel_for(grouping.busy.size() * per_group, [&](int64_t task) {
      const Grouping::Group& group = grouping.busy[task / per_group];
      const int64_t panel = task % per_group;
      stack.multiply(group.index * per_group + panel, packed + group.first * inputs, group.tiles,
                     nullptr, [&](int64_t row, const float* sums) {
                       epilogue.write(sums, grouping.entries[group.first + row], panel);
                     });
    });
  });
}

void mix_experts(In<float, 3> outputs, In<float, 2> gates, In<float, 2> residual, int32_t live_rows,
                 float scale, Out<float, 2> y) {
  const int64_t k = gates.shape[1], size = y.shape[1];
  for_each_row(clip(live_rows, 0, y.shape[0]), k * size, [&](int64_t row) {
    for (int64_t i = 0; i < size; i += kLanes) {
      Vec sum{};
      for (int64_t j = 0; j < k; ++j)
        sum = fma(splat(gates(row, j)), load(outputs.at(row, j, i), size - i), sum);
      store(y.at(row, i), size - i,
            residual ? scale * sum + load(residual.at(row, i), size - i) : scale * sum);
    }
  });
}
