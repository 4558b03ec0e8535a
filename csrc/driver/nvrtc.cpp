#include "nvrtc.h"

#include <array>
#include <cstdlib>
#include <memory>

#include "../ir/printable.h"
#include "error.h"
#include "library.h"

namespace cudagraph_ext::detail {
namespace {

std::string nvrtc_file() {
  const char* given = std::getenv("CUDAGRAPH_EXT_NVRTC");
  return given != nullptr ? given : "libnvrtc.so." + std::to_string(CUDART_VERSION / 1000);
}

/// Its header is not a part of every toolkit. Each function returns zero for success.
struct Nvrtc {
  SharedLibrary library{"NVRTC", nvrtc_file()};
  int (*version)(int*, int*) = library["nvrtcVersion"];
  int (*create)(void**, const char*, const char*, int, void*,
                void*) = library["nvrtcCreateProgram"];
  int (*destroy)(void**) = library["nvrtcDestroyProgram"];
  int (*compile)(void*, int, const char* const*) = library["nvrtcCompileProgram"];
  int (*log_size)(void*, size_t*) = library["nvrtcGetProgramLogSize"];
  int (*log)(void*, char*) = library["nvrtcGetProgramLog"];
  int (*cubin_size)(void*, size_t*) = library["nvrtcGetCUBINSize"];
  int (*cubin)(void*, char*) = library["nvrtcGetCUBIN"];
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
    throw GraphError("NVRTC cannot compile a kernel: " + first_line(log));
  }
  return fetch(program, library.cubin_size, library.cubin);
}

}  // namespace cudagraph_ext::detail
