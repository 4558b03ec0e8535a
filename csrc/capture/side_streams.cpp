#include "side_streams.h"

#include <algorithm>

#include "../driver/streams.h"

namespace cudagraph_ext::detail {

void SideStreams::add(c10::cuda::CUDAStream stream) {
  if (std::ranges::count(streams_, stream) == 0) streams_.push_back(stream);
}

void SideStreams::join(cudaStream_t stream) const {
  for (cudaStream_t side : streams_) {
    if (!is_capturing(side)) wait_for(stream, side);
  }
}

void SideStreams::join_captured(cudaStream_t stream) const {
  for (cudaStream_t side : streams_) {
    if (is_capturing(side)) wait_for(stream, side);
  }
}

void SideStreams::fork(cudaStream_t stream) const {
  for (cudaStream_t side : streams_) {
    if (!is_capturing(side)) wait_for(side, stream);
  }
}

}  // namespace cudagraph_ext::detail
