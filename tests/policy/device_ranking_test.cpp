#include <gtest/gtest.h>

#include <stdexcept>
#include <vector>

#include "../../csrc/policy/device_ranking.h"

namespace cudagraph_ext::detail {
namespace {

using enum DeviceSelectionStrategy;

const std::vector<DeviceFacts> kDevices{
    {.id = 0, .major = 8, .minor = 9, .memory_bytes = 24ULL << 30, .clock_khz = 2'500'000},
    {.id = 1, .major = 9, .minor = 0, .memory_bytes = 80ULL << 30, .clock_khz = 1'900'000},
    {.id = 2, .major = 8, .minor = 0, .memory_bytes = 96ULL << 30, .clock_khz = 1'400'000},
    {.id = 3, .major = 9, .minor = 0, .memory_bytes = 80ULL << 30, .clock_khz = 1'900'000},
};

TEST(DeviceRanking, EachStrategyChoosesItsBest) {
  EXPECT_EQ(choose_device(kDevices, DEFAULT, 3), 3);
  EXPECT_EQ(choose_device(kDevices, HIGHEST_COMPUTE_CAPABILITY, 0), 1);
  EXPECT_EQ(choose_device(kDevices, MOST_MEMORY, 0), 2);
  EXPECT_EQ(choose_device(kDevices, FASTEST_CLOCK, 3), 0);
}

TEST(DeviceRanking, TheMinorVersionCounts) {
  const std::vector devices{kDevices[2], kDevices[0]};
  EXPECT_EQ(choose_device(devices, HIGHEST_COMPUTE_CAPABILITY, 2), 0);
}

TEST(DeviceRanking, ThePreferredDeviceWinsATie) {
  EXPECT_EQ(choose_device(kDevices, HIGHEST_COMPUTE_CAPABILITY, 3), 3);
  EXPECT_EQ(choose_device(kDevices, HIGHEST_COMPUTE_CAPABILITY, 7), 1);
}

TEST(DeviceRanking, AMissingDeviceIsAnError) {
  EXPECT_THROW(choose_device(kDevices, DEFAULT, 7), std::invalid_argument);
  EXPECT_THROW(choose_device({}, MOST_MEMORY, 0), std::invalid_argument);
}

}  // namespace
}  // namespace cudagraph_ext::detail
