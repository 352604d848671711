// A stand-in for a GPU, for the CUDA source that TVM generates.
//
// A kernel with barriers becomes a coroutine, and each thread of a block one call of it, run from
// barrier to barrier. Threads and blocks go in ascending or descending order, so that a result that
// depends on their order shows as a difference between two runs.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>
#include <vector_functions.h>

#include <coroutine>
#include <type_traits>
#include <utility>

#ifdef RUNNER_HALF
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#undef __shared__
#undef __launch_bounds__
#define __shared__ static
#define __launch_bounds__(...)
#define __syncthreads() co_yield __LINE__

static uint3 threadIdx, blockIdx;

template <typename T> T min(T a, T b) { return b < a ? b : a; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
template <typename T> T atomicAdd(T* sum, T value) { return std::exchange(*sum, *sum + value); }

namespace runner {

constexpr int kExited = 0;
static bool first_in_block;

struct Thread {
  struct promise_type {
    int line = kExited;
    Thread get_return_object() { return {std::coroutine_handle<promise_type>::from_promise(*this)}; }
    std::suspend_always initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    std::suspend_always yield_value(int barrier) { return line = barrier, std::suspend_always(); }
    void return_void() { line = kExited; }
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

inline int fail(const char* message) {
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
  return -1;
}

template <typename T> T argument(const TVMFFIAny& value) {
  if constexpr (std::is_pointer_v<T>) return (T)value.v_ptr;
  else if constexpr (std::is_floating_point_v<T>) return value.v_float64;
  else return value.v_int64;
}

inline uint3 nth(int64_t i, const int64_t* extent, bool descending) {
  if (descending) i = extent[0] * extent[1] * extent[2] - 1 - i;
  return make_uint3(i % extent[0], i / extent[0] % extent[1], i / extent[0] / extent[1]);
}

template <typename Start> int run_block(Start start, const int64_t* block, bool descending) {
  const int count = block[0] * block[1] * block[2];
  if constexpr (std::is_void_v<decltype(start())>) {
    for (int i = 0; i < count; i++) {
      threadIdx = nth(i, block, descending), first_in_block = i == 0;
      start();
    }
    return 0;
  } else {
    Thread threads[1024];
    for (int i = 0; i < count; i++) threads[i] = start();
    bool together = true;
    for (int round = 0; together && (round == 0 || !threads[0].handle.done()); round++) {
      for (int i = 0; i < count; i++) {
        threadIdx = nth(i, block, descending), first_in_block = round == 0 && i == 0;
        threads[i].handle.resume();
        together &= threads[i].handle.promise().line == threads[0].handle.promise().line;
      }
    }
    for (int i = 0; i < count; i++) threads[i].handle.destroy();
    return together ? 0 : fail("the threads of a block did not all reach the same barrier");
  }
}

// After the kernel's own arguments come the launch's extents; `axes` places each of them among the
// grid's x, y and z and then the block's.
template <typename Result, typename... Args, size_t... I>
int launch(Result (*kernel)(Args...), const TVMFFIAny* args, int count, const int* axes,
           int most_threads, std::index_sequence<I...>) {
  int64_t extent[6] = {1, 1, 1, 1, 1, 1};
  for (int i = sizeof...(Args); i < count; i++) extent[*axes++] = args[i].v_int64;
  const int64_t limit[6] = {2147483647, 65535, 65535, 1024, 1024, 64};
  for (int i = 0; i < 6; i++) {
    if (extent[i] < 1 || extent[i] > limit[i]) return fail("a launch is outside CUDA's limits");
  }
  if (extent[3] * extent[4] * extent[5] > min(most_threads, 1024)) {
    return fail("a block has more threads than CUDA's limits or its launch bounds allow");
  }
  const bool descending = getenv("TVMOPS_RUNNER_DESCENDING");
  FlushDenormals flush(getenv("TVMOPS_RUNNER_FLUSH"));
  auto start = [&] { return kernel(argument<Args>(args[I])...); };
  for (int64_t i = 0; i < extent[0] * extent[1] * extent[2]; i++) {
    blockIdx = nth(i, extent, descending);
    if (run_block(start, extent + 3, descending)) return -1;
  }
  return 0;
}

template <typename Result, typename... Args>
int launch(Result (*kernel)(Args...), const TVMFFIAny* args, int count, const int* axes, int most) {
  return launch(kernel, args, count, axes, most, std::index_sequence_for<Args...>());
}

}  // namespace runner

// TVM's pool rounds temporaries up and reuses them, which would hide overruns and stale reads.
extern "C" void* runner_allocate(int, int, uint64_t bytes, int, int) {
  void* memory = nullptr;
  return posix_memalign(&memory, 256, bytes) ? nullptr : memset(memory, 0xff, bytes);
}

extern "C" int runner_free(int, int, void* memory) { return free(memory), 0; }
