#pragma once

#include <atomic>
#include <map>
#include <string>
#include <vector>

#include "executable.h"

namespace cudagraph_ext::detail {

/// Times each node of the graphs that one owner launches. One may be at work in the process.
class Profiler {
 public:
  /// Where a captured node came from.
  struct Origin {
    uint32_t index = 0;
    std::string module;
    std::string op;
    std::string region;
  };

  struct Run {
    uint32_t launch = 0;  ///< The same for all nodes of one launch.
    uint64_t start = 0;   ///< In nanoseconds.
    uint64_t end = 0;
  };

  /// A node as it is launched.
  struct Node {
    std::string kernel;             ///< Or its kind, if it is none.
    std::vector<Origin> origins{};  ///< Several if it is fused, and none if it is hidden.
    std::vector<uint32_t> dependencies{};
    std::vector<Run> runs{};
  };

  /// One CUDA graph: a stage of a graph, in one of its forms.
  struct Part {
    std::string graph;
    std::vector<Node> nodes{};
  };

  /// `owner` is a launcher's. Throws GraphError while another is at work.
  static void start(const void* owner);
  /// Wait for the GPU first. Parts are in the order of their first launches.
  static std::vector<Part> stop();
  /// After that, as `detach_if_quiet` says.
  static void detach();

  [[nodiscard]] static bool watches(const void* owner) {
    return watched_.load(std::memory_order_relaxed) == owner;
  }
  /// Call it before each launch that it watches.
  static void note(const std::string& graph, const CapturedGraph& captured,
                   const Executable& executable, size_t stage);

 private:
  static std::atomic<const void*> watched_;
};

}  // namespace cudagraph_ext::detail
