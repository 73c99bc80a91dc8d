// The kernels' own threads. A decode step has hundreds of parallel regions of some ten microseconds
// each, which is less than XLA's pool takes to wake up, so these threads spin between regions.
#pragma once

#include <cstdint>

namespace jax_spec {

int thread_count();

// Asks for huge pages under a large result. XLA maps a temporary anew for each call, and faulting
// it in 4 KiB at a time would cost a tenth of a wide step.
void expect_to_fill(void* start, int64_t bytes);

// Memory that a region's tasks read through, each the next equal part.
struct Stream {
  uintptr_t begin = 0, end = 0;
};

void run_tasks(int64_t count, void (*task)(const void* context, int64_t index), const void* context,
               Stream stream);

// Runs `body(i)` for each i in [0, count). A thread takes consecutive indices for as long as it
// can.
template <class Body>
void parallel_for(int64_t count, const Body& body, Stream stream = {}) {
  run_tasks(
      count, [](const void* body, int64_t i) { (*static_cast<const Body*>(body))(i); }, &body,
      stream);
}

}  // namespace jax_spec
