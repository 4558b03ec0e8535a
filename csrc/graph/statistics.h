#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "../capture/capture_mode.h"

namespace cudagraph_ext {

/// A graph's counts and times at one moment. Collecting them never makes a replay wait.
struct GraphStatistics {
  using Time = std::chrono::system_clock::time_point;

  std::string name;
  CaptureMode capture_mode = CaptureMode::THREAD_LOCAL;
  std::optional<std::string> cloned_from;
  Time created_at;
  std::optional<Time> last_executed_at;
  int64_t node_count = 0;
  int64_t launched_node_count = 0;  ///< Those that a replay launches, after fusion.
  int64_t edge_count = 0;           ///< As it now runs, with a fused group as a chain.
  int64_t execution_count = 0;
  int64_t instantiation_count = 0;
  int64_t update_count = 0;  ///< The captures that updated the executable in place.
  int64_t optimization_count = 0;
  int64_t error_count = 0;             ///< The captures, replays and changes that failed.
  double total_execution_time_ms = 0;  ///< GPU time of the replays that have finished.
  double last_execution_time_ms = 0;
  int64_t memory_bytes = 0;  ///< Of its pool, which other graphs may share.

  /// Every field but the two names, as a number. Times are seconds since 1970, and
  /// `last_executed_at` is left out before the first replay.
  [[nodiscard]] std::vector<std::pair<std::string, double>> numbers() const;
  bool operator==(const GraphStatistics&) const = default;
};

}  // namespace cudagraph_ext
