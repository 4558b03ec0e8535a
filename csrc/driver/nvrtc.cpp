#include "nvrtc.h"

#include <dlfcn.h>

#include <array>
#include <cstdlib>
#include <memory>

#include "error.h"

namespace cudagraph_ext::detail {
namespace {

void* open_nvrtc() {
  const char* given = std::getenv("CUDAGRAPH_EXT_NVRTC");
  const std::string own = "libnvrtc.so." + std::to_string(CUDART_VERSION / 1000);
  void* library = dlopen(given != nullptr ? given : own.c_str(), RTLD_NOW);
  if (library == nullptr) throw GraphError(std::string("cannot load NVRTC: ") + dlerror());
  return library;
}

/// Converts to any pointer to a function.
struct Symbol {
  void* library;
  const char* name;

  template <class Function>
  operator Function*() const {
    void* function = dlsym(library, name);
    if (function == nullptr) throw GraphError(std::string("cannot load NVRTC: it lacks ") + name);
    return reinterpret_cast<Function*>(function);
  }
};

/// Its header is not a part of every toolkit. Each function returns zero for success.
struct Nvrtc {
  void* library = open_nvrtc();
  int (*version)(int*, int*) = Symbol{library, "nvrtcVersion"};
  int (*create)(void**, const char*, const char*, int, void*, void*) = Symbol{library,
                                                                              "nvrtcCreateProgram"};
  int (*destroy)(void**) = Symbol{library, "nvrtcDestroyProgram"};
  int (*compile)(void*, int, const char* const*) = Symbol{library, "nvrtcCompileProgram"};
  int (*log_size)(void*, size_t*) = Symbol{library, "nvrtcGetProgramLogSize"};
  int (*log)(void*, char*) = Symbol{library, "nvrtcGetProgramLog"};
  int (*cubin_size)(void*, size_t*) = Symbol{library, "nvrtcGetCUBINSize"};
  int (*cubin)(void*, char*) = Symbol{library, "nvrtcGetCUBIN"};
};

const Nvrtc& nvrtc() {
  static const Nvrtc functions;
  return functions;
}

std::string fetch(void* program, int (*size)(void*, size_t*), int (*get)(void*, char*)) {
  size_t bytes = 0;
  size(program, &bytes);
  std::string data(bytes, '\0');
  get(program, data.data());
  return data;
}

}  // namespace

std::string nvrtc_version() {
  int major = 0;
  int minor = 0;
  nvrtc().version(&major, &minor);
  return std::to_string(major) + "." + std::to_string(minor);
}

std::string compile_to_cubin(const std::string& source, const std::string& architecture) {
  const Nvrtc& library = nvrtc();
  void* program = nullptr;
  if (library.create(&program, source.c_str(), "fused.cu", 0, nullptr, nullptr) != 0) {
    throw GraphError("NVRTC cannot begin a program");
  }
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, library.destroy);
  const std::string target = "--gpu-architecture=" + architecture;
  const std::array options = {target.c_str(), "--std=c++17", "--device-as-default-execution-space",
                              "--disable-warnings"};
  if (library.compile(program, options.size(), options.data()) != 0) {
    const std::string log = fetch(program, library.log_size, library.log);
    throw GraphError("NVRTC cannot compile a kernel: " + log.substr(0, log.find('\n')));
  }
  return fetch(program, library.cubin_size, library.cubin);
}

}  // namespace cudagraph_ext::detail
