#include "registry.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "graph_state.h"
#include "spelling.h"

namespace cudagraph_ext::detail {
namespace {

constexpr size_t kMostListed = 10;

struct Entry {
  uint64_t serial = 0;
  std::weak_ptr<Graph> graph;
  std::shared_ptr<Graph> owner;
};

/// No graph may die under the lock, because its destructor takes it.
struct Table {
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
Table& table() {
  static auto& instance = *new Table;
  return instance;
}

}  // namespace

std::shared_ptr<Graph> Registry::add(std::string name, Naming naming, const GraphOptions& options) {
  if (name.empty()) throw std::invalid_argument("a graph's name cannot be empty");
  const GraphOptions resolved = resolve(options);
  std::shared_ptr<Graph> graph;
  const std::lock_guard lock(table().mutex);
  const uint64_t serial = table().next_serial++;
  if (const Entry* holder = table().newest(name)) {
    if (naming == Naming::Unique) {
      const std::string stem = name;
      for (uint64_t number = 2; table().newest(name) != nullptr; ++number) {
        name = stem + "_" + std::to_string(number);
      }
    } else if (naming == Naming::Owned || holder->owner) {
      throw GraphError("a graph named " + in_quotes(name) +
                       " exists already. Choose another name, or release that graph.");
    }
  }
  graph.reset(new Graph(std::make_unique<GraphState>(name, resolved)));
  table().entries.emplace(std::move(name),
                          Entry{serial, graph, naming == Naming::Owned ? graph : nullptr});
  return graph;
}

std::shared_ptr<Graph> Registry::find(const std::string& name) {
  const std::lock_guard lock(table().mutex);
  const Entry* entry = table().newest(name);
  return entry != nullptr ? entry->graph.lock() : nullptr;
}

std::shared_ptr<Graph> Registry::find_owned(const std::string& name) {
  const std::lock_guard lock(table().mutex);
  const Entry* entry = table().newest(name);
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
  const std::lock_guard lock(table().mutex);
  if (Entry* entry = table().newest(name)) owner = std::move(entry->owner);
}

void Registry::prune(const std::string& name) noexcept {
  const std::lock_guard lock(table().mutex);
  auto [entry, last] = table().entries.equal_range(name);
  while (entry != last) {
    entry = entry->second.graph.expired() ? table().entries.erase(entry) : std::next(entry);
  }
}

std::vector<std::shared_ptr<Graph>> live_graphs() {
  std::map<uint64_t, std::weak_ptr<Graph>> by_age;
  {
    const std::lock_guard lock(table().mutex);
    for (const auto& [name, entry] : table().entries) by_age.emplace(entry.serial, entry.graph);
  }
  std::vector<std::shared_ptr<Graph>> graphs;
  for (const auto& [serial, weak] : by_age) {
    if (std::shared_ptr<Graph> graph = weak.lock()) graphs.push_back(std::move(graph));
  }
  return graphs;
}

}  // namespace cudagraph_ext::detail
