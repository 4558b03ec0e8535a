#include "registry.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "../ir/printable.h"
#include "manual_capture.h"
#include "options.h"

namespace cudagraph_ext::detail {
namespace {

constexpr size_t kMostListed = 10;
/// A wrapper may have thousands of graphs, so beyond this a name's number is not the lowest free
/// one.
constexpr uint64_t kMostTried = 32;

struct Entry {
  uint64_t serial = 0;
  std::weak_ptr<Graph> graph;
  std::shared_ptr<Graph> owner;
};

/// No graph may die under the lock, because its destructor takes it.
struct GraphTable {
  std::mutex mutex;
  std::multimap<std::string, Entry> entries;  ///< Those of one name stand oldest first.
  uint64_t next_serial = 0;

  Entry* newest(const std::string& name) {
    auto [first, last] = entries.equal_range(name);
    while (last != first) {
      if (Entry& entry = (--last)->second; !entry.graph.expired()) return &entry;
    }
    return nullptr;
  }
};

/// Never destroyed: at exit, CUDA may be gone before its graphs would be.
GraphTable& graph_table() {
  static auto& instance = *new GraphTable;
  return instance;
}

/// The same options with a device that has been chosen and checked.
GraphOptions resolve(const GraphOptions& options) {
  GraphOptions resolved = options;
  if (options.device) {
    check_device("a graph's device", *options.device);
  } else {
    // Without a GPU, it is the capture that fails.
    resolved.device = c10::cuda::device_count() == 0 ? 0 : c10::cuda::current_device();
  }
  if (options.pool && (options.pool->first == 0) == (options.pool->second == 0)) {
    throw std::invalid_argument("a graph's pool must come from graph_pool_handle() or pool()");
  }
  return resolved;
}

}  // namespace

std::shared_ptr<Graph> Registry::add(std::string name, Naming naming, const GraphOptions& options) {
  const GraphOptions resolved = resolve(options);
  return insert(std::move(name), naming, resolved.device.value(), resolved).graph;
}

std::shared_ptr<Graph> Registry::add_clone(std::string name, Naming naming, Graph& original) {
  std::optional<GraphOptions> options;
  if (const auto& manual = original.manual_) {
    options = {.capture_mode = manual->mode(), .pool = manual->given_pool()};
  }
  auto clone = insert(std::move(name), naming, original.device().index(), options, &original).graph;
  try {
    clone->editor_->copy_from(*original.editor_);
  } catch (...) {
    if (naming == Naming::Owned) disown(clone->name());
    throw;
  }
  return clone;
}

Registry::View Registry::add_view(std::string name, c10::DeviceIndex device) {
  return insert(name.empty() ? "graph" : std::move(name), Naming::Unique, device, std::nullopt);
}

Registry::View Registry::insert(std::string name, Naming naming, c10::DeviceIndex device,
                                const std::optional<GraphOptions>& options, const Graph* original) {
  if (name.empty()) throw std::invalid_argument("a graph's name cannot be empty");
  std::shared_ptr<Graph> graph;
  const std::lock_guard lock(graph_table().mutex);
  const uint64_t serial = graph_table().next_serial++;
  if (const Entry* holder = graph_table().newest(name)) {
    if (naming == Naming::Unique) {
      const std::string stem = name;
      for (uint64_t number = 2; graph_table().newest(name) != nullptr; ++number) {
        if (number == kMostTried) number = std::max(number, serial + 1);
        name = stem + "_" + std::to_string(number);
      }
    } else if (naming == Naming::Owned || holder->owner) {
      throw GraphError("a graph named " + in_quotes(name) +
                       " exists already. Choose another name, or release that graph.");
    }
  }
  auto launcher = std::make_shared<Launcher>(name, device);
  graph.reset(new Graph(launcher, options));
  if (original != nullptr) graph->cloned_from_ = original->name();
  graph_table().entries.emplace(std::move(name),
                                Entry{serial, graph, naming == Naming::Owned ? graph : nullptr});
  return {std::move(launcher), graph};
}

std::shared_ptr<Graph> Registry::find(const std::string& name) {
  const std::lock_guard lock(graph_table().mutex);
  const Entry* entry = graph_table().newest(name);
  return entry != nullptr ? entry->graph.lock() : nullptr;
}

std::shared_ptr<Graph> Registry::find_owned(const std::string& name) {
  const std::lock_guard lock(graph_table().mutex);
  const Entry* entry = graph_table().newest(name);
  return entry != nullptr ? entry->owner : nullptr;
}

std::shared_ptr<Graph> Registry::get(const std::string& name) {
  if (std::shared_ptr<Graph> graph = find(name)) return graph;
  const std::vector<std::shared_ptr<Graph>> graphs = live_graphs();
  std::string text = "no graph is named " + in_quotes(name) + ". Capture one first";
  for (size_t i = 0; i < std::min(graphs.size(), kMostListed); ++i) {
    text += (i == 0 ? ", or use one of " : ", ") + in_quotes(graphs[graphs.size() - 1 - i]->name());
  }
  throw GraphError(text + (graphs.size() > kMostListed ? ", ..." : "."));
}

void Registry::disown(const std::string& name) {
  std::shared_ptr<Graph> owner;
  const std::lock_guard lock(graph_table().mutex);
  if (Entry* entry = graph_table().newest(name)) owner = std::move(entry->owner);
}

void Registry::prune(const std::string& name) noexcept {
  const std::lock_guard lock(graph_table().mutex);
  auto [entry, last] = graph_table().entries.equal_range(name);
  while (entry != last) {
    entry = entry->second.graph.expired() ? graph_table().entries.erase(entry) : std::next(entry);
  }
}

std::vector<std::shared_ptr<Graph>> live_graphs() {
  std::map<uint64_t, std::weak_ptr<Graph>> by_age;
  {
    const std::lock_guard lock(graph_table().mutex);
    for (const auto& [name, entry] : graph_table().entries)
      by_age.emplace(entry.serial, entry.graph);
  }
  std::vector<std::shared_ptr<Graph>> graphs;
  for (const auto& [serial, weak] : by_age) {
    if (std::shared_ptr<Graph> graph = weak.lock()) graphs.push_back(std::move(graph));
  }
  return graphs;
}

}  // namespace cudagraph_ext::detail
