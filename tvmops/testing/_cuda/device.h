// A stand-in for a GPU, for the CUDA source that TVM generates.
//
// A kernel whose threads wait for each other becomes a coroutine, and each thread one call of it.
// One warp after another runs up to the block's next barrier. Threads, warps and blocks go in
// ascending or descending order, so a result that depends on their order differs between two runs.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <vector_functions.h>

#include <coroutine>
#include <type_traits>
#include <utility>

#include "launch.h"

#ifdef RUNNER_HALF
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#undef __shared__
#undef __launch_bounds__
#define __shared__ static
#define __launch_bounds__(...)
#define __syncthreads() co_await runner::wait(__LINE__, nullptr, nullptr)

static uint3 threadIdx, blockIdx;

template <typename T> T min(T a, T b) { return b < a ? b : a; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
template <typename T> T atomicAdd(T* sum, T value) { return std::exchange(*sum, *sum + value); }

namespace runner {

constexpr int kWarp = 32, kExited = 0;
static bool first_in_block;
static const char* fault;
static unsigned char* dynamic_shared;

// What a warp does once all its lanes have come, from each lane's request.
using Collective = void (*)(void** requests, int lanes);

// Where the thread that ran last has stopped. With no collective, it is at a barrier.
static struct Stop {
  int line;
  Collective collective;
  void* request;
} stop;

inline std::suspend_always wait(int line, Collective collective, void* request) {
  return stop = {line, collective, request}, std::suspend_always();
}

struct Thread {
  struct promise_type {
    Thread get_return_object() { return {std::coroutine_handle<promise_type>::from_promise(*this)}; }
    std::suspend_always initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() { stop = {kExited}; }
    void unhandled_exception() {}
    static void* operator new(size_t bytes) { return aligned_alloc(64, (bytes + 63) / 64 * 64); }
    static void operator delete(void* frame) { free(frame); }
  };
  std::coroutine_handle<promise_type> handle;
};

// All ones is a NaN, so nothing that an earlier block left behind can pass for a result.
template <typename T> void unwritten(T& shared) {
  if (first_in_block) memset((void*)&shared, 0xff, sizeof shared);
}

// A thread's own array. In a coroutine's frame it would have neither its alignment nor guard zones.
template <typename T> struct Local {
  T* memory;
  Local() { posix_memalign((void**)&memory, 64, sizeof(T)), memset((void*)memory, 0xff, sizeof(T)); }
  ~Local() { free(memory); }
};

// Denormal numbers count as zero, as they do under fast math.
struct FlushDenormals {
#if defined(__x86_64__)
  unsigned before = __builtin_ia32_stmxcsr();
  explicit FlushDenormals(bool on) { __builtin_ia32_ldmxcsr(before | (on ? 0x8040 : 0)); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(before); }
#else
  uint64_t before = __builtin_aarch64_get_fpcr64();
  explicit FlushDenormals(bool on) { __builtin_aarch64_set_fpcr64(before | (on ? 1 << 24 : 0)); }
  ~FlushDenormals() { __builtin_aarch64_set_fpcr64(before); }
#endif
};

inline int64_t ordered(int64_t i, int64_t count, bool descending) {
  return descending ? count - 1 - i : i;
}

inline uint3 nth(int64_t i, const unsigned* extent) {
  return make_uint3(i % extent[0], i / extent[0] % extent[1], i / extent[0] / extent[1]);
}

// Returns the line of the barrier that it came to.
inline int run_warp(Thread* threads, int first, int lanes, const unsigned* block, bool descending) {
  for (void* requests[kWarp];;) {
    Stop leader;
    for (int i = 0; i < lanes; i++) {
      const int lane = ordered(i, lanes, descending);
      threadIdx = nth(first + lane, block);
      threads[first + lane].handle.resume();
      first_in_block = false, requests[lane] = stop.request;
      if (i == 0) leader = stop;
      if (stop.line == leader.line) continue;
      fault = stop.collective || leader.collective
                  ? "the lanes of a warp did not all reach the same shuffle or matrix instruction"
                  : "the threads of a block did not all reach the same barrier";
    }
    if (!fault && leader.collective) leader.collective(requests, lanes);
    if (fault || !leader.collective) return leader.line;
  }
}

template <typename Start> void run_block(Start start, const unsigned* block, bool descending) {
  const int count = block[0] * block[1] * block[2], warps = (count + kWarp - 1) / kWarp;
  first_in_block = true;
  if constexpr (std::is_void_v<decltype(start())>) {
    for (int i = 0; i < count; i++, first_in_block = false) {
      threadIdx = nth(ordered(i, count, descending), block);
      start();
    }
  } else {
    Thread threads[1024];
    for (int i = 0; i < count; i++) threads[i] = start();
    for (int barrier = -1; !fault && barrier != kExited;) {
      for (int i = 0; i < warps && !fault; i++) {
        const int first = ordered(i, warps, descending) * kWarp;
        const int line = run_warp(threads, first, min(kWarp, count - first), block, descending);
        if (i && line != barrier && !fault) {
          fault = "the threads of a block did not all reach the same barrier";
        }
        barrier = line;
      }
    }
    for (int i = 0; i < count; i++) threads[i].handle.destroy();
  }
}

template <typename Result, typename... Args, size_t... I>
const char* run(Result (*kernel)(Args...), const Launch& launch, std::index_sequence<I...>) {
  const bool descending = getenv("TVMOPS_RUNNER_DESCENDING");
  FlushDenormals flush(getenv("TVMOPS_RUNNER_FLUSH"));
  auto start = [&] { return kernel(*(Args*)launch.arguments[I]...); };
  const int64_t blocks = int64_t(launch.grid[0]) * launch.grid[1] * launch.grid[2];
  posix_memalign((void**)&dynamic_shared, 1024, launch.shared_bytes);
  fault = nullptr;
  for (int64_t i = 0; i < blocks && !fault; i++) {
    blockIdx = nth(ordered(i, blocks, descending), launch.grid);
    memset(dynamic_shared, 0xff, launch.shared_bytes);
    run_block(start, launch.block, descending);
  }
  return free(dynamic_shared), fault;
}

template <auto kernel, typename Result, typename... Args>
Kernel describe(Result (*)(Args...), unsigned most_threads) {
  static const Parameter parameters[] = {{sizeof(Args), std::is_pointer_v<Args>}..., {}};
  auto run_it = [](const Launch& at) { return run(kernel, at, std::index_sequence_for<Args...>()); };
  return {most_threads, sizeof...(Args), parameters, run_it};
}

}  // namespace runner

#include "warp.h"
