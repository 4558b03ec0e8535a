#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

namespace cudagraph_ext::detail {

/// Throws GraphError if the driver is too old to have it.
void* driver_symbol(const char* symbol, unsigned version);

/// Declares `name` as a function of the CUDA driver. libcuda is not linked, so that this library
/// loads on a machine without a driver.
#define DRIVER_FUNCTION(name, symbol, version) \
  PFN_##symbol##_v##version name =             \
      reinterpret_cast<PFN_##symbol##_v##version>(driver_symbol(#symbol, version))

}  // namespace cudagraph_ext::detail
