#pragma once

#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>

namespace cudagraph_ext::detail {

/// A graph's FFT kernels use the tables of plans that torch's cache owns, and gives no way to
/// hold. This count moves on whenever that cache may have destroyed a plan.
uint64_t fft_plan_losses();

/// Whether the cache has room for so many plans at once.
bool fft_cache_holds(c10::DeviceIndex device, size_t plans);

}  // namespace cudagraph_ext::detail
