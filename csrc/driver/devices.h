#pragma once

#include <string>
#include <utility>
#include <vector>

#include "../policy/device_ranking.h"

namespace cudagraph_ext::detail {

/// The first `count` devices. No context is made on any of them.
std::vector<DeviceFacts> describe_devices(int count);

/// The current device's (lowest, highest) priority.
std::pair<int, int> current_priority_range();

bool has_clusters(int device);

/// As "sm_90".
std::string architecture_of(int device);

/// Of the current device.
size_t free_device_bytes();

}  // namespace cudagraph_ext::detail
