#include "device_ranking.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>

namespace cudagraph_ext::detail {
namespace {

std::pair<int64_t, int> merit(const DeviceFacts& device, DeviceSelectionStrategy strategy) {
  switch (strategy) {
    case DeviceSelectionStrategy::HIGHEST_COMPUTE_CAPABILITY:
      return {device.major, device.minor};
    case DeviceSelectionStrategy::MOST_MEMORY:
      return {static_cast<int64_t>(device.memory_bytes), 0};
    case DeviceSelectionStrategy::FASTEST_CLOCK:
      return {device.clock_khz, 0};
    case DeviceSelectionStrategy::DEFAULT:
      break;
  }
  return {0, 0};
}

}  // namespace

int choose_device(std::span<const DeviceFacts> devices, DeviceSelectionStrategy strategy,
                  int preferred_id) {
  if (devices.empty()) throw std::invalid_argument("cannot select a device: there is no GPU");
  const int best =
      std::ranges::max(devices, {}, [&](const DeviceFacts& device) {
        return std::tuple(merit(device, strategy), device.id == preferred_id, -device.id);
      }).id;
  if (strategy == DeviceSelectionStrategy::DEFAULT && best != preferred_id) {
    std::string ids;
    for (const DeviceFacts& device : devices) {
      ids += (ids.empty() ? "" : ", ") + std::to_string(device.id);
    }
    throw std::invalid_argument("cannot select a device: preferred_device_id is " +
                                std::to_string(preferred_id) + ", but the devices are " + ids);
  }
  return best;
}

}  // namespace cudagraph_ext::detail
