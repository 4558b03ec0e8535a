#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "../trace/reason.h"

namespace cudagraph_ext {

/// A part of a target that is replayed. A target that is captured whole is its only segment.
struct Segment {
  std::string module;
  int64_t graphs = 0;
  int64_t replays = 0;
};

/// What a wrapper has done, and why it has not done more.
struct Report {
  std::string name;
  int64_t calls = 0;
  int64_t replays = 0;  ///< The calls that launched a graph.
  std::vector<Segment> segments;
  std::vector<Reason> reasons;     ///< The dearest first.
  std::vector<std::string> notes;  ///< Such as that it stepped aside, or was never called.
  double seconds = 0;  ///< Of all calls. A replay counts with the GPU's time, if that is longer.
  double seconds_in_graphs = 0;
  int64_t memory_bytes = 0;  ///< Of its pools and executables.
  int64_t node_count = 0;
  int64_t launched_node_count = 0;  ///< What fusion leaves of those.

  /// The share of the calls' time that was spent in replays.
  [[nodiscard]] double time_in_graphs() const {
    return seconds > 0 ? seconds_in_graphs / seconds : 0;
  }
  /// Adds the report of a wrapper that is the module `path` of this one's model.
  void include(const Report& part, const std::string& path);

  /// As a table.
  [[nodiscard]] std::string str() const;
};

}  // namespace cudagraph_ext
