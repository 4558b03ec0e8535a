#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>

namespace cudagraph_ext::detail {

/// Throws GraphError if the driver is too old to have it.
void* driver_symbol(const char* symbol, unsigned version);

/// Declares `name` as a function of the CUDA driver. libcuda is not linked, so that this library
/// loads on a machine without a driver.
#define DRIVER_FUNCTION(name, symbol, version) \
  PFN_##symbol##_v##version name =             \
      reinterpret_cast<PFN_##symbol##_v##version>(driver_symbol(#symbol, version))

/// A library that is loaded at run time, and never closed. It throws GraphError for what is
/// missing.
class SharedLibrary {
 public:
  /// Converts to any pointer to a function.
  struct Symbol {
    void* address;

    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  SharedLibrary(std::string name, const std::string& file);
  Symbol operator[](const char* symbol) const;

 private:
  std::string name_;
  void* handle_;
};

}  // namespace cudagraph_ext::detail
