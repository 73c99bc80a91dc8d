// The machine's two limits: how fast it streams memory, and how fast it multiplies in registers.

void read_memory(In<uint32_t, 2> words, int32_t streams, Out<uint32_t, 1> checksums) {
  parallel_for(words.shape[0], [&](int64_t row) {
    const int64_t length = words.shape[1] / std::max(streams, 1);
    BitVec sum{};
    for (int64_t i = 0; i + 16 <= length; i += 16) {
      for (int64_t stream = 0; stream < streams; ++stream) {
        const uint32_t* line = words.at(row, stream * length + i);
        prefetch(line + 4096);
        UNROLL for (int v = 0; v < 16; v += kLanes) sum += read<BitVec>(line + v);
      }
    }
    checksums(row) = 0;
    for (int lane = 0; lane < kLanes; ++lane) checksums(row) += sum[lane];
  });
}

// Multiplies each weight by 1 for `repeats` times, with the GEMM's instruction, and adds it all up.
void multiply_registers(In<void, 1> weights, int32_t repeats, Out<float, 1> products) {
  with_type(weights.dtype, [&]<class W>(W) {
    parallel_for(weights.shape[0], [&](int64_t i) {
      W copies[kLanes * kDepth<W>];
      std::fill_n(copies, std::size(copies), weights.as<const W>()(i));
      Input<W> ones[kLanes];
      Dot<W>::store_inputs(ones, splat(1));
      const Vec x = Dot<W>::inputs(ones), w = Dot<W>::weights(copies, 0);
      Vec sums[kAccumulators];  // distinct starts keep the compiler from merging the chains
      UNROLL for (int a = 0; a < kAccumulators; ++a) sums[a] =
          splat(a - (kAccumulators - 1) / 2.0f);
      for (int32_t left = repeats; left > 0; left -= kAccumulators * kLanes * Dot<W>::kStep) {
        UNROLL for (int a = 0; a < kAccumulators; ++a) sums[a] = Dot<W>::add(sums[a], x, w);
      }
      Vec total{};
      UNROLL for (int a = 0; a < kAccumulators; ++a) total += sums[a];
      products(i) = sum_lanes(total);
    });
  });
}
