// The kernels' own threads. A decode step has hundreds of parallel regions of some ten microseconds
// each, which is less than XLA's pool takes to wake up, so these threads spin between regions.
#pragma once

#include <cstdint>

namespace jax_spec {

int thread_count();

// XLA maps a large temporary anew for each call, and faulting it in 4 KiB at a time would cost a
// tenth of a wide step. So ask for huge pages under a large result before filling it.
void expect_to_fill(void* start, int64_t bytes);

void run_tasks(int64_t count, void (*task)(const void* context, int64_t index),
               const void* context);

// Runs `body(i)` for each i in [0, count). A thread takes consecutive indices for as long as it
// can.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
  run_tasks(
      count, [](const void* body, int64_t i) { (*static_cast<const Body*>(body))(i); }, &body);
}

}  // namespace jax_spec
