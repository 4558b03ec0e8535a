#include "error.h"

#include <string>

namespace cudagraph_ext::detail {

void fail(cudaError_t error, const char* action) {
  cudaGetLastError();
  throw GraphError(std::string("cannot ") + action + ": " + cudaGetErrorString(error));
}

}  // namespace cudagraph_ext::detail
