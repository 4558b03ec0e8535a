#pragma once

#include <cstdint>
#include <span>

namespace cudagraph_ext {

/// How `select_device` chooses.
enum class DeviceSelectionStrategy : uint8_t {
  DEFAULT,  ///< The preferred id.
  HIGHEST_COMPUTE_CAPABILITY,
  MOST_MEMORY,
  FASTEST_CLOCK,
};

namespace detail {

struct DeviceFacts {
  int id = 0;
  int major = 0;  ///< Compute capability.
  int minor = 0;
  uint64_t memory_bytes = 0;
  int clock_khz = 0;
};

/// The id of the best device. `preferred_id` wins a tie, and otherwise the lowest id does.
/// Throws std::invalid_argument if there are no devices, or if DEFAULT names one that is not there.
int choose_device(std::span<const DeviceFacts> devices, DeviceSelectionStrategy strategy,
                  int preferred_id);

}  // namespace detail
}  // namespace cudagraph_ext
