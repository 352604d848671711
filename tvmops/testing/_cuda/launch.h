// What the stand-in driver and a compiled kernel know of each other.
#pragma once

#include <stddef.h>

namespace runner {

struct Launch {
  unsigned grid[3], block[3];
  size_t shared_bytes;
  void** arguments;
};

struct Parameter {
  size_t bytes;
  bool is_pointer;
};

// A library has one of these for each kernel, under the name "kernel_NAME".
struct Kernel {
  unsigned most_threads;
  size_t parameter_count;
  const Parameter* parameters;
  // Returns what went wrong, or null.
  const char* (*run)(const Launch&);
};

}  // namespace runner
