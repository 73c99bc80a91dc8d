// One block works on one row of scores: passes over it, reductions, and selection without a sort.
#pragma once

#include "cuda/launch.h"

namespace jax_spec {

constexpr int kRowThreads = kWarp * kWarp;

// Every thread gets the result, and the order of operations is fixed.
template <class T, class Combine>
DEVICE T reduce(T value, Combine combine) {
  __shared__ T board[kWarp];
  auto across_warp = [&] {
    UNROLL for (int flip = kWarp / 2; flip > 0; flip /= 2) {
      value = combine(value, __shfl_xor_sync(kAllLanes, value, flip));
    }
  };
  across_warp();
  __syncthreads();  // the last reduction has been read
  if (threadIdx.x % kWarp == 0) board[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = board[threadIdx.x % kWarp];
  across_warp();
  return value;
}

template <class T>
DEVICE T sum(T value) {
  return reduce(value, [](T a, T b) { return a + b; });
}

// A token's place in the order of its row: a higher score comes first, then a lower id.
using Key = unsigned long long;
constexpr Key kAnyToken = 0xffffffff;

DEVICE Key key_of(float score, uint32_t token) {
  const uint32_t bits = __float_as_uint(score + 0.0f);  // -0 ties with 0
  return Key{bits >> 31 ? bits : bits ^ 0x7fffffff} << 32 | token;
}

DEVICE float score_of(Key key) {
  const uint32_t bits = key >> 32;
  return __uint_as_float(bits >> 31 ? bits : bits ^ 0x7fffffff);
}

// The last key of the tokens that score at least `floor`, and more than -inf.
DEVICE Key down_to(float floor) { return key_of(fmaxf(floor, -FLT_MAX), kAnyToken); }

// A thread always visits the same tokens, so it may rewrite them without a barrier.
template <class T>
struct Row {
  const T* scores;
  int size;

  template <class Visit>
  DEVICE void for_each(Visit visit) const {
    constexpr int kInFlight = 8;
    for (int first = threadIdx.x; first < size; first += kInFlight * kRowThreads) {
      float loaded[kInFlight];
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        const int token = first + i * kRowThreads;
        loaded[i] = token < size ? float(scores[token]) : 0;
      }
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kRowThreads < size) visit(loaded[i], first + i * kRowThreads);
      }
    }
  }

  // Over the tokens whose keys lie from `low` to `high`. A NaN has no key.
  template <class Visit>
  DEVICE void for_each_key(Key low, Key high, Visit visit) const {
    for_each([&](float score, int token) {
      const Key key = key_of(score, token);
      if (low <= key && key <= high && !isnan(score)) visit(key);
    });
  }

  struct Peaks {
    float own, all;  // of this thread's tokens, and of the row, which is NaN if any score is
  };

  DEVICE Peaks peaks() const {
    float own = -INFINITY;
    bool broken = false;
    for_each([&](float score, int) { own = fmaxf(own, score), broken |= isnan(score); });
    return {own,
            reduce(broken ? NAN : own, [](float a, float b) { return isnan(a) || a > b ? a : b; })};
  }
};

// A key that at least k tokens reach, given each thread's best score: roughly the k-th of those.
DEVICE Key bound_top_k(float own_peak, int k) {
  const Key own = key_of(own_peak, 0);
  Key bound = ~Key{0};
  for (Key bit = Key{1} << 63; bit >> 46; bit /= 2) {
    if (__syncthreads_count(own <= bound - bit) >= k) bound -= bit;
  }
  return min(bound, down_to(-INFINITY));
}

// Weights are integers, so that no sum depends on the order in which the list was filled.
using Weight = unsigned long long;

// Finds where the running weight of a row's tokens, best first, reaches a target. Passes over the
// row halve the range of keys until its tokens fit a list, in which each can look at all others.
template <class T>
class Selector {
 public:
  static constexpr int kCapacity = 512;

  DEVICE explicit Selector(Row<T> row) : row_(row) {}

  // Lists the tokens in a range of keys, unless they are too many.
  DEVICE bool list(Key low, Key high) {
    if (low_ <= low && high <= high_) return true;
    __shared__ Key keys[kCapacity];
    __shared__ int count;
    __syncthreads();  // the last list has been read
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    int place = 0;
    row_.for_each_key(low, high, [&](Key key) {
      if (place < kCapacity && (place = atomicAdd(&count, 1)) < kCapacity) keys[place] = key;
    });
    __syncthreads();
    if (count > kCapacity) return low_ = 1, high_ = 0, false;
    return keys_ = keys, count_ = count, low_ = low, high_ = high, true;
  }

  template <class Weigh>
  DEVICE Weight weight(Key low, Key high, Weigh weigh) const {
    Weight own = 0;
    if (low_ <= low && high <= high_) {
      for_own_key(low, high, [&](Key key) { own = weigh(key); });
    } else {
      row_.for_each_key(low, high, [&](Key key) { own += weigh(key); });
    }
    return sum(own);
  }

  // Calls `visit(key, the weight before it in the range)` for this thread's entry of the list.
  template <class Weigh, class Visit>
  DEVICE void rank(Key low, Key high, Weigh weigh, Visit visit) const {
    for_own_key(low, high, [&](Key key) {
      Weight before = 0;
      for (int i = 0; i < count_; ++i) {
        if (low <= keys_[i] && keys_[i] < key) before += weigh(keys_[i]);
      }
      visit(key, before);
    });
  }

  // The key at which the weight reaches `target`, which is positive; or `last`, if none up to it.
  template <class Weigh>
  DEVICE Key find(Key last, Weight target, Weigh weigh) {
    Key low = 0, high = last, found = last;
    for (int pass = 0; !list(low, high); ++pass) {
      // Most keys belong to scores near 0, and few tokens do: the first passes just halve the
      // score.
      const Key half = down_to(score_of(high) / 2);
      const Key middle = pass < 4 && low <= half && half < high ? half : low + (high - low) / 2;
      const Weight better = weight(low, middle, weigh);
      if (better >= target) {
        high = middle;
      } else {
        low = middle + 1, target -= better;
      }
    }
    rank(low, high, weigh, [&](Key key, Weight before) {
      if (before < target && target <= before + weigh(key)) found = key;
    });
    return reduce(found, [](Key a, Key b) { return min(a, b); });
  }

 private:
  template <class Visit>
  DEVICE void for_own_key(Key low, Key high, Visit visit) const {
    if (threadIdx.x >= count_) return;
    if (const Key key = keys_[threadIdx.x]; low <= key && key <= high) visit(key);
  }

  Row<T> row_;
  const Key* keys_ = nullptr;
  int count_ = 0;
  Key low_ = 1, high_ = 0;  // the range that is listed
};

struct CountEach {
  DEVICE Weight operator()(Key) const { return 1; }
};

}  // namespace jax_spec
