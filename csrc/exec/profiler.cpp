#include "profiler.h"

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "../driver/activity.h"
#include "../driver/error.h"

namespace cudagraph_ext::detail {
namespace {

struct Notes {
  std::vector<Profiler::Part> parts;
  std::map<uint32_t, size_t> part_of;                 ///< By an executable's activity id.
  std::vector<std::map<uint32_t, uint32_t>> node_of;  ///< For each part, by a node's.
};

std::mutex notes_mutex;
Notes notes;

Profiler::Part describe_part(const std::string& graph, const CapturedGraph& captured,
                             const Lowered& lowered, const Stage& stage,
                             std::span<const cudaGraphNode_t> handles) {
  Profiler::Part part{graph};
  std::unordered_map<cudaGraphNode_t, size_t> places;
  for (cudaGraphNode_t handle : handles) {
    places[handle] = part.nodes.size();
    const cudaGraphNodeType type = node_type(handle);
    part.nodes.push_back(
        {type == cudaGraphNodeTypeKernel ? describe_kernel(handle).name() : kind_name(type)});
  }
  for (uint32_t index = stage.first_node; index < stage.end_node; ++index) {
    const Instruction& op = captured.instruction_of(index);
    part.nodes[places.at(lowered.nodes[index])].origins.push_back(
        {index, op.module, op.name, op.region});
  }
  for (const GraphEdge& edge : read_edges(handles)) {
    part.nodes[edge.to].dependencies.push_back(edge.from);
  }
  return part;
}

}  // namespace

std::atomic<const void*> Profiler::watched_ = nullptr;

void Profiler::start(const void* owner) {
  const std::lock_guard lock(notes_mutex);
  if (watched_ != nullptr) throw GraphError("cannot profile inside another cg.profile");
  start_activities();
  notes = {};
  watched_ = owner;
}

void Profiler::note(const std::string& graph, const CapturedGraph& captured,
                    const Executable& executable, size_t stage) {
  const std::lock_guard lock(notes_mutex);
  if (watched_ == nullptr) return;
  const uint32_t id = activity_id(executable.raw(stage));
  if (notes.part_of.contains(id)) return;
  const Lowered& lowered = executable.lowered();
  const auto graph_lock = captured.lock();
  const std::vector<cudaGraphNode_t> handles = nodes_of(lowered.stages[stage].graph);
  std::map<uint32_t, uint32_t> node_of;
  // An update in place pairs the nodes in their order, and CUPTI goes on naming the first ones.
  const auto named = nodes_of(executable.instantiated().stages[stage].graph);
  for (uint32_t i = 0; i < named.size(); ++i) node_of[activity_id(named[i])] = i;
  notes.parts.push_back(describe_part(graph, captured, lowered, lowered.stages[stage], handles));
  notes.node_of.push_back(std::move(node_of));
  notes.part_of[id] = notes.parts.size() - 1;
}

std::vector<Profiler::Part> Profiler::stop() {
  const std::lock_guard lock(notes_mutex);
  watched_ = nullptr;
  Notes taken = std::exchange(notes, {});
  for (const Activity& activity : stop_activities()) {
    const auto part = taken.part_of.find(activity.executable);
    if (part == taken.part_of.end()) continue;
    const auto node = taken.node_of[part->second].find(activity.node);
    if (node == taken.node_of[part->second].end()) {
      throw GraphError("cannot profile: CUPTI has timed a node that the graph does not have");
    }
    taken.parts[part->second].nodes[node->second].runs.push_back(
        {activity.launch, activity.start, activity.end});
  }
  return std::move(taken.parts);
}

void Profiler::detach() {
  const std::lock_guard lock(notes_mutex);
  if (watched_ == nullptr) detach_if_quiet();
}

}  // namespace cudagraph_ext::detail
