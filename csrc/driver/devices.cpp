#include "devices.h"

#include "error.h"

namespace cudagraph_ext::detail {
namespace {

int device_attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, device), "query a device");
  return value;
}

}  // namespace

std::vector<DeviceFacts> describe_devices(int count) {
  std::vector<DeviceFacts> devices;
  for (int id = 0; id < count; ++id) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, id), "query a device");
    devices.push_back({.id = id,
                       .major = properties.major,
                       .minor = properties.minor,
                       .memory_bytes = properties.totalGlobalMem,
                       .clock_khz = device_attribute(cudaDevAttrClockRate, id)});
  }
  return devices;
}

std::pair<int, int> current_priority_range() {
  std::pair<int, int> range;
  check(cudaDeviceGetStreamPriorityRange(&range.first, &range.second), "read the priority range");
  return range;
}

bool has_clusters(int device) { return device_attribute(cudaDevAttrClusterLaunch, device) != 0; }

std::string architecture_of(int device) {
  return "sm_" + std::to_string(device_attribute(cudaDevAttrComputeCapabilityMajor, device)) +
         std::to_string(device_attribute(cudaDevAttrComputeCapabilityMinor, device));
}

size_t free_device_bytes() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "read the device's free memory");
  return free;
}

}  // namespace cudagraph_ext::detail
