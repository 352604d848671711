// What the lanes of a warp do together: shuffles, and WMMA's matrix instructions.
#pragma once

#define __shfl_xor_sync(...) (co_await runner::shuffle(__LINE__, __VA_ARGS__))

namespace runner {

template <typename T> struct Shuffle {
  int line;
  unsigned mask;
  T value, received;
  int distance, width;

  static void exchange(void** requests, int lanes) {
    for (int lane = 0; lane < lanes; lane++) {
      Shuffle& own = *(Shuffle*)requests[lane];
      const int from = lane ^ own.distance;
      if (own.mask != ~0u >> (kWarp - lanes) || from >= lanes || own.width != kWarp) {
        fault = "a shuffle must name every lane of its warp, and read from one of them";
        return;
      }
      own.received = ((Shuffle*)requests[from])->value;
    }
  }
  bool await_ready() { return false; }
  void await_suspend(std::coroutine_handle<>) { wait(line, exchange, this); }
  T await_resume() { return received; }
};

template <typename T> Shuffle<T> shuffle(int line, unsigned mask, T value, int distance, int width) {
  return {line, mask, value, value, distance, width};
}

}  // namespace runner

// A fragment's layout is hidden, so the first lane holds all of it here, and the others nothing.
namespace nvcuda::wmma {

constexpr int kSide = 16, kSize = kSide * kSide;
struct matrix_a; struct matrix_b; struct accumulator; struct row_major; struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <typename Use, int M, int N, int K, typename T, typename Layout = void> struct fragment {
  static_assert(M == kSide && N == kSide && K == kSide);
  float values[kSize];
  fragment() { memset(values, 0xff, sizeof values); }
};

struct Instruction {
  int line;
  void (*act)(const Instruction&);
  float *d, *a, *b, *c;
  void* memory;
  unsigned pitch, pitch_bytes;
  bool transposed;
  float value;
  // For a store: the warp's sums, of which each lane writes its share when it goes on.
  const float* stored;
  int lane;

  int at(int i) const {
    return transposed ? i % kSide * pitch + i / kSide : i / kSide * pitch + i % kSide;
  }
  static void issue(void** requests, int lanes) {
    const Instruction& first = *(Instruction*)requests[0];
    for (int lane = 0; lane < lanes; lane++) {
      Instruction& own = *(Instruction*)requests[lane];
      own.lane = lane, own.stored = first.act ? nullptr : first.d;
      if (lanes < runner::kWarp || own.memory != first.memory || own.pitch != first.pitch) {
        runner::fault = "a matrix instruction needs all 32 lanes, with the same arguments";
      }
    }
    if ((uintptr_t)first.memory % 32 || first.pitch_bytes % 16) {
      runner::fault = "a fragment must start on 32 bytes, and its pitch be a multiple of 16";
    }
    if (first.act && !runner::fault) first.act(first);
  }
  bool await_ready() { return false; }
  void await_suspend(std::coroutine_handle<>) { runner::wait(line, issue, this); }
  void await_resume() {
    for (int i = lane; stored && i < kSize; i += runner::kWarp) ((float*)memory)[at(i)] = stored[i];
  }
};

template <typename Fragment> Instruction fill_fragment(int line, Fragment& to, float value) {
  auto act = [](const Instruction& it) { for (int i = 0; i < kSize; i++) it.d[i] = it.value; };
  return {.line = line, .act = act, .d = to.values, .value = value};
}

template <typename Use, typename T, typename Layout>
Instruction load_matrix_sync(int line, fragment<Use, kSide, kSide, kSide, T, Layout>& to,
                             const T* from, unsigned pitch) {
  auto act = [](const Instruction& it) {
    for (int i = 0; i < kSize; i++) it.d[i] = float(((const T*)it.memory)[it.at(i)]);
  };
  return {.line = line, .act = act, .d = to.values, .memory = (void*)from, .pitch = pitch,
          .pitch_bytes = pitch * unsigned(sizeof(T)), .transposed = std::is_same_v<Layout, col_major>};
}

using Sums = fragment<accumulator, kSide, kSide, kSide, float>;

inline Instruction store_matrix_sync(int line, float* to, Sums& from, unsigned pitch, layout_t layout) {
  return {.line = line, .d = from.values, .memory = to, .pitch = pitch, .pitch_bytes = pitch * 4,
          .transposed = layout == mem_col_major};
}

// It stays within its fragments, and the sanitizers would make it most of a test's time.
__attribute__((no_sanitize("address", "undefined"), optimize("O3"))) inline void multiply(
    const Instruction& it) {
  for (int i = 0; i < kSize; i += kSide) {
    float row[kSide];
    for (int j = 0; j < kSide; j++) row[j] = it.c[i + j];
    for (int k = 0; k < kSide; k++) {
      for (int j = 0; j < kSide; j++) row[j] += it.a[i + k] * it.b[k * kSide + j];
    }
    for (int j = 0; j < kSide; j++) it.d[i + j] = row[j];
  }
}

template <typename T, typename Left, typename Right>
Instruction mma_sync(int line, Sums& d, fragment<matrix_a, kSide, kSide, kSide, T, Left>& a,
                     fragment<matrix_b, kSide, kSide, kSide, T, Right>& b, Sums& c) {
  return {.line = line, .act = multiply, .d = d.values, .a = a.values, .b = b.values, .c = c.values};
}

}  // namespace nvcuda::wmma
