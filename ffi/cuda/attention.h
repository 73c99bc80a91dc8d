// Paged tree attention over atoms. The definition is in jax_spec/kernels/attention.py.
//
// A query is one head of one row. A block takes up to 64 queries of an atom that share a KV head,
// 16 to a warp, through one split of the keys. A second kernel merges the splits.
#pragma once

#include <mma.h>

#include <type_traits>

#include "cuda/launch.h"

namespace jax_spec {
namespace attention {

namespace wmma = nvcuda::wmma;

constexpr int kSide = 16;  // of a matrix fragment, and the tokens in a page
constexpr int kSquare = kSide * kSide;
constexpr int kWarps = 4, kThreads = kWarps * kWarp, kQueries = kWarps * kSide;
constexpr int kMostSplits = 64;

template <class Use, class T, class Layout = void>
using Fragment = wmma::fragment<Use, kSide, kSide, kSide, T, Layout>;
using Sums = Fragment<wmma::accumulator, float>;

struct alignas(16) Eight {
  float x[8];
};

struct Problem {
  In<float, 2> queries;
  In<void, 5> keys, values;
  In<int32_t, 2> tables;
  Ints seq, q_start, q_len, total_extent, prefix;
  In<int32_t, 2> masks;
  In<int32_t, 0> layer;
  int group, q_block, window;
  float scale, cap;
  Out<float, 4> parts;       // [splits, rows, heads, size]: each split's own result
  Out<float, 3> log_totals;  // [splits, rows, heads]: the log of its weight
};

DEVICE unsigned below(int index, int size) { return max(0, min(index, size - 1)); }

// The cache rows that one query sees.
struct Sight {
  const int32_t* mask;
  int words, prefix, oldest = 0;

  DEVICE Sight(const int32_t* mask, int words, int prefix, int window)
      : mask(mask), words(words), prefix(prefix) {
    if (window <= 0) return;
    int excess = -window;
    for (int word = 0; word < words; ++word) excess += __popc(mask[word]);
    for (oldest = prefix + min(excess, 0); excess > 0; ++oldest) excess -= picks(oldest - prefix);
  }

  DEVICE bool picks(int bit) const { return bit < 32 * words && (mask[bit / 32] >> bit % 32 & 1); }
  DEVICE bool sees(int row) const { return row >= oldest && (row < prefix || picks(row - prefix)); }
};

// 8 KiB of keys and as much of values. They wait in registers while the last tile is worked on.
template <class T, int kSize>
struct Tile {
  static constexpr int kKeys = 4096 / kSize, kPages = kKeys / kSide;
  static constexpr int kPerToken = kSize / 8, kPerPage = kSide * kPerToken;  // 16-byte pieces
  static constexpr int kPerThread = kPages * kPerPage / kThreads;
  static constexpr int kStride = kSize + kSide;  // spreads the values' rows over the banks

  uint4 keys[kPerThread], values[kPerThread];

  // Values from `end` on become 0: stale cells may hold NaN, which a weight of 0 would not hide.
  DEVICE void fetch(const Problem& p, const int32_t* table, unsigned first, unsigned end) {
    const unsigned blocks = p.values.shape[1], layer = below(p.layer(), p.values.shape[0]);
    UNROLL for (unsigned i = 0; i < kPerThread; ++i) {
      const unsigned page = first / kSide + i * kThreads / kPerPage;
      const unsigned piece = i * kThreads % kPerPage + threadIdx.x;
      keys[i] = values[i] = uint4{};
      if (page * kSide >= end) continue;
      const size_t head =
          (size_t{layer} * blocks + below(table[page], blocks)) * gridDim.y + blockIdx.y;
      keys[i] = static_cast<const uint4*>(p.keys.data)[head * kPerPage + piece];
      if (page * kSide + piece / kPerToken >= end) continue;
      values[i] = static_cast<const uint4*>(p.values.data)[head * kPerPage + piece];
    }
  }

  // Keys become [page][dimension][token], and values [token][dimension].
  DEVICE void share(T* shared_keys, T* shared_values) const {
    UNROLL for (int i = 0; i < kPerThread; ++i) {
      const unsigned piece = i * kThreads + threadIdx.x;
      T* token = shared_values + piece / kPerToken * kStride;
      reinterpret_cast<uint4*>(token)[piece % kPerToken] = values[i];
      if constexpr (std::is_same_v<T, __half>) {
        reinterpret_cast<uint4*>(shared_keys)[piece] = keys[i];
      } else {  // a piece holds two dimensions, side by side, of four tokens
        const auto [x, y, z, w] = keys[i];
        uint2* even = reinterpret_cast<uint2*>(shared_keys) + piece / 4 * 8 + piece % 4;
        even[0] = {(x & 0xffff) | y << 16, (z & 0xffff) | w << 16};
        even[4] = {x >> 16 | (y & 0xffff0000), z >> 16 | (w & 0xffff0000)};
      }
    }
  }
};

// One warp's running softmax. Lanes i and i + 16 look after query i.
//
// Which lane holds which element of a fragment is unspecified, so whatever depends on the query
// goes through shared memory. There, in [key][query] order, a lane's cells are those at 32j + lane.
template <class T, int kSize>
struct Mixer {
  using Keys = Tile<T, kSize>;
  using Queries = Fragment<wmma::matrix_a, T, wmma::row_major>;
  static constexpr int kSteps = kSize / kSide, kCells = Keys::kKeys / 2;
  // Neither registers nor shared memory have room for the whole of a large query.
  static constexpr int kHeld = 4, kParked = kSteps - kHeld;

  float* scores;
  T *weights, *parked;
  unsigned lane = threadIdx.x % kWarp;
  unsigned own_eight =
      lane % kSide * kSide + lane / kSide * 8;  // in a square of [query][dimension]
  float peak = -FLT_MAX, total = 0;
  Queries held[kHeld];
  Sums mixed[kSteps];

  DEVICE void start(const float* query) {
    Eight mine[kSteps];
    UNROLL for (int d = 0; d < kSteps; ++d) {
      mine[d] = reinterpret_cast<const Eight*>(query)[2 * d + lane / kSide];
    }
    UNROLL for (int d = 0; d < kSteps; ++d) {
      T* square = d < kHeld ? weights : parked + (d - kHeld) * kSquare;
      UNROLL for (int j = 0; j < 8; ++j) square[own_eight + j] = T(mine[d].x[j]);
      wmma::fill_fragment(mixed[d], 0.0f);
      if (d >= kHeld) continue;
      __syncwarp();
      wmma::load_matrix_sync(held[d], square, kSide);
      __syncwarp();
    }
  }

  DEVICE void score(const T* keys) {
    UNROLL_BY(1) for (int page = 0; page < Keys::kPages; ++page) {
      Sums sums;
      wmma::fill_fragment(sums, 0.0f);
      auto step = [&](int d, const Queries& query) {
        Fragment<wmma::matrix_b, T, wmma::row_major> key;
        wmma::load_matrix_sync(key, keys + (page * kSteps + d) * kSquare, kSide);
        wmma::mma_sync(sums, query, key, sums);
      };
      UNROLL for (int d = 0; d < kHeld; ++d) step(d, held[d]);
      UNROLL_BY(4) for (int d = 0; d < kParked; ++d) {
        Queries query;
        wmma::load_matrix_sync(query, parked + d * kSquare, kSide);
        step(kHeld + d, query);
      }
      wmma::store_matrix_sync(scores + page * kSquare, sums, kSide, wmma::mem_col_major);
    }
    __syncwarp();
  }

  // Turns scores into weights, and leaves in their place the factor by which earlier sums fade.
  DEVICE void weigh(const Problem& p, const Sight& sight, int first, int end) {
    float* mine = scores + lane;
    if (p.cap > 0 || first < sight.oldest || first + Keys::kKeys > min(sight.prefix, end)) {
      UNROLL_BY(1) for (int j = 0; j < kCells; ++j) {
        const int row = first + 2 * j + lane / kSide;
        float& score = mine[kWarp * j];
        if (p.cap > 0) score = p.cap / p.scale * tanhf(p.scale / p.cap * score);
        if (row >= end || !sight.sees(row)) score = -INFINITY;
      }
    }
    const float old_peak = peak;
    UNROLL for (int j = 0; j < kCells; ++j) peak = fmaxf(peak, mine[kWarp * j] * p.scale);
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, kSide));
    const float fade = __expf(old_peak - peak);
    total *= fade;
    UNROLL for (int j = 0; j < kCells; ++j) {
      const float weight = __expf(mine[kWarp * j] * p.scale - peak);
      weights[kWarp * j + lane] = T(weight);
      total += weight;
    }
    UNROLL for (int j = 0; j < 8; ++j) mine[kWarp * j] = fade;
    __syncwarp();
  }

  DEVICE void mix(const T* values) {
    Sums fade;  // of the same type as the sums, so its elements lie as theirs do
    wmma::load_matrix_sync(fade, scores, kSide, wmma::mem_col_major);
    UNROLL for (int d = 0; d < kSteps; ++d) {
      UNROLL for (int j = 0; j < Sums::num_elements; ++j) mixed[d].x[j] *= fade.x[j];
    }
    UNROLL_BY(1) for (int page = 0; page < Keys::kPages; ++page) {
      Fragment<wmma::matrix_a, T, wmma::col_major> weight;
      wmma::load_matrix_sync(weight, weights + page * kSquare, kSide);
      UNROLL for (int d = 0; d < kSteps; ++d) {
        Fragment<wmma::matrix_b, T, wmma::row_major> value;
        wmma::load_matrix_sync(value, values + (page * Keys::kStride + d) * kSide, Keys::kStride);
        wmma::mma_sync(mixed[d], weight, value, mixed[d]);
      }
    }
  }

  // Returns the log of the query's total weight.
  DEVICE float finish(float* result, bool wanted) {
    total += __shfl_xor_sync(kAllLanes, total, kSide);
    const float inverse = 1 / total;
    UNROLL for (int d = 0; d < kSteps; ++d) {
      wmma::store_matrix_sync(scores, mixed[d], kSide, wmma::mem_row_major);
      __syncwarp();
      Eight mine = *reinterpret_cast<const Eight*>(scores + own_eight);
      __syncwarp();
      UNROLL for (int j = 0; j < 8; ++j) mine.x[j] *= inverse;
      if (wanted) reinterpret_cast<Eight*>(result)[2 * d + lane / kSide] = mine;
    }
    return peak + logf(total);
  }
};

// The grid is [atoms * tiles of queries, KV heads, splits].
template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, kSize < 256 ? 3 : 2) attend_split(const Problem p) {
  constexpr int kKeys = Tile<T, kSize>::kKeys;
  __shared__ __align__(32) T keys[kKeys * kSize];
  __shared__ __align__(32) T values[kKeys * Tile<T, kSize>::kStride];
  __shared__ __align__(32) T weights[kWarps][kKeys * kSide];
  __shared__ __align__(32) float scores[kWarps][kKeys * kSide];
  __shared__ __align__(32) T parked[kWarps][Mixer<T, kSize>::kParked * kSquare + kSide];

  const int rows = p.queries.shape[0], tiles = gridDim.x / int(p.seq.shape[0]);
  const int atom = blockIdx.x / tiles, split = blockIdx.z, warp = threadIdx.x / kWarp;
  const int seq = p.seq(atom), first_row = p.q_start(atom);
  if (!within(seq, p.tables.shape[0]) || !within(first_row, rows)) return;
  const int height = clip(p.q_len(atom), 0, min(p.q_block, rows - first_row));
  const int done = blockIdx.x % tiles * kQueries, count = min(height * p.group - done, kQueries);
  if (count <= 0) return;

  // Spare lanes repeat the last query.
  const int index = warp * kSide + threadIdx.x % kSide, query = done + min(index, count - 1);
  const int row = first_row + query / p.group, head = blockIdx.y * p.group + query % p.group;
  const bool busy = warp * kSide < count, wanted = index < count;

  const int extent = clip(p.total_extent(atom), 0, p.tables.shape[1] * kSide);
  int oldest = p.window > 0 ? extent : 0;
  for (int i = 0; i < height && oldest > 0; ++i) {
    oldest = clip(int64_t{p.prefix(first_row + i)} - p.window, 0, oldest);
  }
  oldest -= oldest % kKeys;
  // A shorter split would write more than it reads.
  const int span = round_up(max(int(ceil_div(extent - oldest, gridDim.z)), 64 + count), kKeys);
  const int begin = oldest + split * span, end = min(begin + span, extent);
  float log_total = -INFINITY;

  if (begin < end) {
    const Sight sight(p.masks.at(row), p.masks.shape[1], clip(p.prefix(row), 0, extent), p.window);
    Mixer<T, kSize> mixer{scores[warp], weights[warp], parked[warp]};
    Tile<T, kSize> tile;
    tile.fetch(p, p.tables.at(seq), begin, end);
    mixer.start(p.queries.at(row, head * kSize));
    for (int first = begin; first < end; first += kKeys) {
      tile.share(keys, values);
      __syncthreads();  // the tile is whole
      tile.fetch(p, p.tables.at(seq), first + kKeys, end);
      if (busy) {
        mixer.score(keys);
        mixer.weigh(p, sight, first, end);
        mixer.mix(values);
      }
      __syncthreads();  // the tile is spent
    }
    if (busy) log_total = mixer.finish(p.parts.at(split, row, head), wanted);
  }
  if (wanted && threadIdx.x % kWarp < kSide) p.log_totals(split, row, head) = log_total;
}

// A block for each query, and a thread for each dimension.
static __global__ void merge_splits(Out<float, 4> parts, Out<float, 3> log_totals, float* y) {
  __shared__ float logs[kMostSplits];
  const int splits = parts.shape[0];
  const int64_t cell = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (threadIdx.x < splits) logs[threadIdx.x] = log_totals.at(threadIdx.x)[blockIdx.x];
  __syncthreads();
  float peak = -FLT_MAX, total = 0, sum = 0;
  for (int split = 0; split < splits; ++split) peak = fmaxf(peak, logs[split]);
  UNROLL_BY(8) for (int split = 0; split < splits; ++split) {
    const float weight = __expf(logs[split] - peak);
    sum += weight * (weight > 0 ? parts.at(split)[cell] : 0);  // an empty split wrote nothing
    total += weight;
  }
  y[cell] = sum / total;
}

template <class T>
auto kernel_for(int64_t size) {
  if (size == 64) return attend_split<T, 64>;
  if (size == 128) return attend_split<T, 128>;
  if (size == 256) return attend_split<T, 256>;
  throw std::invalid_argument("heads must have 64, 128 or 256 dimensions");
}

}  // namespace attention

inline void attend(cudaStream_t stream, In<float, 2> queries, In<void, 5> keys, In<void, 5> values,
                   In<int32_t, 2> tables, Ints seq, Ints q_start, Ints q_len, Ints total_extent,
                   Ints prefix, In<int32_t, 2> masks, In<int32_t, 0> layer, int32_t q_heads,
                   int32_t q_block, float scale, float cap, int32_t window, Out<float, 2> y,
                   Out<float, 4> parts, Out<float, 3> log_totals) {
  using namespace attention;
  const int kv_heads = values.shape[2], size = values.shape[4], splits = parts.shape[0];
  const int group = q_heads / kv_heads;
  if (splits > kMostSplits) throw std::invalid_argument("too many splits");
  if (splits == 1) parts.data = y.data;
  const Problem problem{queries, keys,         values, tables, seq,   q_start,
                        q_len,   total_extent, prefix, masks,  layer, group,
                        q_block, window,       scale,  cap,    parts, log_totals};
  launch(keys.dtype == Dtype::kF16 ? kernel_for<__half>(size) : kernel_for<__nv_bfloat16>(size),
         dim3(seq.shape[0] * ceil_div(q_block * group, kQueries), kv_heads, splits), kThreads,
         stream, problem);
  if (splits > 1)
    launch(merge_splits, y.shape[0] * q_heads, size, stream, parts, log_totals, y.data);
}

}  // namespace jax_spec
