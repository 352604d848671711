// The real NVRTC, but each cubin also carries its source, for the stand-in driver to compile.

#include <dlfcn.h>

#include <string>

static void* const real = dlopen(REAL, RTLD_LAZY | RTLD_GLOBAL);

template <typename... Args> static int forward(const char* name, Args... args) {
  return ((int (*)(Args...))dlsym(real, name))(args...);
}

extern "C" int nvrtcCreateProgram(void* made, const char* source, const char* name, int headers,
                                  void* contents, void* names) {
  const std::string text = source;
  const std::string both = text + "\n__device__ char source[] = R\"source(" BEGIN + text + ")source\";";
  return forward(__func__, made, both.c_str(), name, headers, contents, names);
}

#define FORWARD(name) \
  extern "C" int name(void* a, void* b, void* c) { return forward(#name, a, b, c); }

FORWARD(nvrtcVersion)
FORWARD(nvrtcCompileProgram)
FORWARD(nvrtcDestroyProgram)
FORWARD(nvrtcGetProgramLog)
FORWARD(nvrtcGetProgramLogSize)
FORWARD(nvrtcGetCUBIN)
FORWARD(nvrtcGetCUBINSize)
FORWARD(nvrtcGetPTX)
FORWARD(nvrtcGetPTXSize)
