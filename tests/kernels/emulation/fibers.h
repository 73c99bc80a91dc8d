// Runs a block's threads as fibers, one at a time, each until it has to wait.
//
// A lane gets as far ahead of its warp, and a warp of its block, as the barriers allow. So a
// missing barrier gives a wrong result on every run, and not once in a while.
#pragma once

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <span>

namespace emulation {

inline void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "emulation: %s\n", rule);
  std::abort();
}

enum class Scope { kWarp, kBlock, kExit };

struct Stop {
  Scope scope;
  unsigned line, matrix_operations;
  bool operator==(const Stop&) const = default;
};

using Context = void* [5];

struct Fiber {
  Context context;
  Stop stop;
  bool started;
};

inline Fiber fibers[1024];
inline unsigned current;
inline Context scheduler;
inline std::function<void()> thread_body;

// The builtins switch stacks without the system call that swapcontext makes.
#define SWITCHES_STACKS [[gnu::noinline, gnu::no_sanitize_address]] inline

SWITCHES_STACKS void jump(Context to) { __builtin_longjmp(to, 1); }

SWITCHES_STACKS void wait(Scope scope, unsigned line) {
  Fiber& self = fibers[current];
  self.stop.scope = scope, self.stop.line = line;
  if (!__builtin_setjmp(self.context)) jump(scheduler);
}

inline void serve() {
  for (;; wait(Scope::kExit, 0)) thread_body();
}

SWITCHES_STACKS void resume(unsigned thread) {
  if (__builtin_setjmp(scheduler)) return;
  Fiber& fiber = fibers[current = thread];
  if (fiber.started) jump(fiber.context);
  constexpr size_t kStack = 128 << 10;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {std::malloc(kStack), 0, kStack};
  makecontext(&start, serve, 0);
  fiber.started = true;
  setcontext(&start);
}

inline void run_warp(unsigned warp, bool backwards) {
  const std::span lanes(fibers + 32 * warp, 32);
  for (Fiber& lane : lanes) lane.stop.matrix_operations = 0;
  do {
    for (unsigned lane = 0; lane < 32; ++lane) resume(32 * warp + (backwards ? 31 - lane : lane));
    for (Fiber& lane : lanes) require(lane.stop == lanes[0].stop, "a warp's lanes diverge");
  } while (lanes[0].stop.scope == Scope::kWarp);
}

inline void run_block(unsigned warps, bool backwards) {
  do {
    for (unsigned i = 0; i < warps; ++i) run_warp(backwards ? warps - 1 - i : i, backwards);
    for (unsigned warp = 0; warp < warps; ++warp) {
      require(fibers[32 * warp].stop.line == fibers[0].stop.line, "a block's barriers diverge");
    }
  } while (fibers[0].stop.scope == Scope::kBlock);
}

}  // namespace emulation
