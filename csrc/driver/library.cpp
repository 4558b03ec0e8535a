#include "library.h"

#include <string>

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

}  // namespace cudagraph_ext::detail
