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
  std::vector<Reason> reasons;
  std::vector<std::string> notes;  ///< Such as that it stepped aside, or was never called.

  /// As a table.
  [[nodiscard]] std::string str() const;
};

}  // namespace cudagraph_ext
