#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>

#include "../capture/capture_mode.h"
#include "../ir/printable.h"
#include "../policy/device_ranking.h"
#include "kernel_node_attribute.h"

// How users write the values of enums.

namespace cudagraph_ext::detail {

/// An enum's names, in the order of its values.
template <class Enum>
inline constexpr auto kNames = nullptr;
template <>
inline constexpr auto kNames<CaptureMode> =
    std::to_array<std::string_view>({"global", "thread_local", "relaxed"});
template <>
inline constexpr auto kNames<ClusterSchedulingPolicy> =
    std::to_array<std::string_view>({"default", "spread", "load_balancing"});
template <>
inline constexpr auto kNames<DeviceSelectionStrategy> = std::to_array<std::string_view>(
    {"default", "highest_compute_capability", "most_memory", "fastest_clock"});

/// The place of `text`, in any letter case, among `choices`. Throws `std::invalid_argument`, which
/// starts with `subject` and lists the choices, if it is none of them.
size_t parse_choice(std::string_view subject, std::string_view text,
                    std::span<const std::string_view> choices);

template <class Enum>
Enum parse_enum(std::string_view subject, std::string_view text) {
  return static_cast<Enum>(parse_choice(subject, text, kNames<Enum>));
}

}  // namespace cudagraph_ext::detail
