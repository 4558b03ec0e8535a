#include "library.h"

#include <dlfcn.h>

#include <string>
#include <utility>

#include "error.h"

namespace cudagraph_ext::detail {

void* driver_symbol(const char* symbol, unsigned version) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(symbol, &address, version, cudaEnableDefault, nullptr),
        "load the CUDA driver");
  if (address == nullptr) {
    throw GraphError(std::string("the CUDA driver is too old: it lacks ") + symbol);
  }
  return address;
}

SharedLibrary::SharedLibrary(std::string name, const std::string& file)
    : name_(std::move(name)), handle_(dlopen(file.c_str(), RTLD_NOW)) {
  if (handle_ == nullptr) throw GraphError("cannot load " + name_ + ": " + dlerror());
}

SharedLibrary::Symbol SharedLibrary::operator[](const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr) throw GraphError("cannot load " + name_ + ": it lacks " + symbol);
  return {address};
}

}  // namespace cudagraph_ext::detail
