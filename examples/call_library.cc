// Calls the library of call_library.py from C++. docs/export.md says how to build this.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <cstdio>
#include <vector>

DLTensor tensor(std::vector<float>& data, int64_t (&shape)[4]) {
  return {data.data(), {kDLCPU, 0}, 4, {kDLFloat, 32, 1}, shape, nullptr, 0};
}

int main(int, char** argv) {
  tvm::ffi::Module library = tvm::ffi::Module::LoadFromFile(argv[1]);
  int64_t image_shape[] = {1, 5, 7, 16}, weight_shape[] = {16, 1, 3, 3};
  std::vector<float> image(5 * 7 * 16, 1), weight(16 * 9, 1), out(image.size());
  DLTensor x = tensor(image, image_shape), w = tensor(weight, weight_shape);
  DLTensor y = tensor(out, image_shape);
  library->GetFunction("blur").value()(&x, &w, &y);
  std::printf("corner %g, middle %g\n", out[0], out[(2 * 7 + 3) * 16]);
}
