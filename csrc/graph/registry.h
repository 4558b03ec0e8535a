#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graph.h"

namespace cudagraph_ext::detail {

/// Every live graph, by name. It holds them weakly, except those that torch.ops made, which have no
/// other owner.
class Registry {
 public:
  enum class Naming : uint8_t {
    Exact,   ///< It hides older graphs of that name. Throws if torch.ops owns one.
    Unique,  ///< A number is added if the name is taken.
    Owned,   ///< Kept alive until `disown`. Throws if the name is taken.
  };

  /// An empty graph.
  static std::shared_ptr<Graph> add(std::string name, Naming naming, const GraphOptions& options);
  /// A graph like `original`, which must be captured.
  static std::shared_ptr<Graph> add_clone(std::string name, Naming naming, Graph& original);

  /// An empty launcher for a wrapper, and the graph through which users see it. A number is added
  /// to `name` if it is taken.
  struct View {
    std::shared_ptr<Launcher> launcher;
    std::shared_ptr<Graph> graph;
  };
  static View add_view(std::string name, c10::DeviceIndex device);

  /// The newest live graph of that name, or null.
  static std::shared_ptr<Graph> find(const std::string& name);
  /// The graph of that name that torch.ops made, or null.
  static std::shared_ptr<Graph> find_owned(const std::string& name);
  /// As `find`, but throws GraphError, listing the names that there are.
  static std::shared_ptr<Graph> get(const std::string& name);
  static void disown(const std::string& name);
  /// Forgets the dead graphs of that name.
  static void prune(const std::string& name) noexcept;

 private:
  /// `options` are those of a graph that is made by hand.
  static View insert(std::string name, Naming naming, c10::DeviceIndex device,
                     const std::optional<GraphOptions>& options, const Graph* original = nullptr);
};

}  // namespace cudagraph_ext::detail
