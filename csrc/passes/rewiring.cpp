#include "rewiring.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "basic_blocks.h"
#include "costs.h"
#include "dependencies.h"
#include "lanes.h"

namespace cudagraph_ext::detail {
namespace {

Dag required_order(const Program& program, const BasicBlock& block) {
  Dag dag = memory_dependencies(block);
  uint32_t last_exclusive = kNone;
  for (uint32_t task = 0; task < block.size(); ++task) {
    if (std::ranges::none_of(program.nodes_of(*block[task]), &NodeFacts::exclusive)) continue;
    if (last_exclusive != kNone) dag[task].push_back(last_exclusive);
    last_exclusive = task;
  }
  reduce(dag);
  return dag;
}

/// A block in its new order, by which its tasks are now numbered.
struct Arrangement {
  BasicBlock operators;
  std::vector<uint32_t> lanes;
  Dag dag;  ///< What memory requires and what the lanes add, reduced.
};

Arrangement arrange(const BasicBlock& block, const Dag& required, const Schedule& schedule) {
  Arrangement result;
  std::vector<uint32_t> place(block.size());
  std::vector<uint32_t> lane_tails(std::ranges::max(schedule.lanes) + 1, kNone);
  for (const uint32_t task : schedule.order) {
    place[task] = static_cast<uint32_t>(result.operators.size());
    result.operators.push_back(block[task]);
    result.lanes.push_back(schedule.lanes[task]);
    auto& waits = result.dag.emplace_back();
    for (const uint32_t before : required[task]) waits.push_back(place[before]);
    uint32_t& tail = lane_tails[schedule.lanes[task]];
    if (tail != kNone) waits.push_back(tail);
    tail = place[task];
  }
  reduce(result.dag);
  return result;
}

/// Adds the nodes of the tasks that cannot be late without making the whole block late.
void add_urgent(const Arrangement& arranged, const std::vector<double>& costs, double slack,
                std::vector<uint32_t>& urgent) {
  const std::vector<double> remaining = time_to_end(arranged.dag, costs);
  const double longest = std::ranges::max(remaining);
  std::vector<double> starts(costs.size());
  for (size_t task = 0; task < costs.size(); ++task) {
    for (const uint32_t before : arranged.dag[task]) {
      starts[task] = std::max(starts[task], starts[before] + costs[before]);
    }
    if (std::max(longest - starts[task] - remaining[task], 0.0) >= slack) continue;
    const Instruction& op = *arranged.operators[task];
    for (uint32_t node = op.first_node; node < op.end_node; ++node) urgent.push_back(node);
  }
}

/// Turns arrangements of operators into edges between nodes.
class Splicer {
 public:
  explicit Splicer(const Program& program)
      : program_(program),
        operator_of_(program.nodes.size()),
        part_of_(program.nodes.size(), kNone),
        has_inner_edge_in_(program.nodes.size()),
        has_inner_edge_out_(program.nodes.size()) {
    for (const Instruction& op : program.instructions) {
      for (uint32_t node = op.first_node; node < op.end_node; ++node) operator_of_[node] = &op;
    }
    for (const Edge& edge : program.edges) {
      if (inner(edge)) has_inner_edge_out_[edge.from] = has_inner_edge_in_[edge.to] = true;
    }
  }

  [[nodiscard]] bool empty() const { return parts_.empty(); }

  void add(const Arrangement& arranged) {
    const auto waiters = successors(arranged.dag);
    Ends part;
    std::vector<Ends> ends;
    for (size_t task = 0; task < arranged.operators.size(); ++task) {
      const Instruction& op = *arranged.operators[task];
      std::fill(part_of_.begin() + op.first_node, part_of_.begin() + op.end_node,
                static_cast<uint32_t>(parts_.size()));
      const Ends& own = ends.emplace_back(ends_of(op));
      for (const uint32_t before : arranged.dag[task]) {
        const bool same_lane = arranged.lanes[before] == arranged.lanes[task];
        join(ends[before].exits, own.entries, same_lane ? along_ : across_);
      }
      if (arranged.dag[task].empty()) append(part.entries, own.entries);
      if (waiters[task].empty()) append(part.exits, own.exits);
    }
    parts_.push_back(std::move(part));
  }

  /// An edge that led into or out of a rearranged block now does so for all of it.
  [[nodiscard]] std::vector<Edge> finish() && {
    std::vector<Edge> outer;
    for (const Edge& edge : program_.edges) {
      const uint32_t from = part_of_[edge.from];
      const uint32_t to = part_of_[edge.to];
      if (inner(edge) || (from == kNone && to == kNone)) {
        along_.push_back(edge);
      } else if (from != to) {
        join(from == kNone ? std::span(&edge.from, 1)
                           : std::span<const uint32_t>(parts_[from].exits),
             to == kNone ? std::span(&edge.to, 1) : std::span<const uint32_t>(parts_[to].entries),
             outer);
      }
    }
    // Several old edges may stand for the same new one.
    std::set<Edge> seen;
    for (const Edge& edge : outer) {
      if (seen.insert(edge).second) along_.push_back(edge);
    }
    append(along_, across_);
    return std::move(along_);
  }

 private:
  /// The nodes that a group of nodes starts with and ends with.
  struct Ends {
    std::vector<uint32_t> entries;
    std::vector<uint32_t> exits;
  };

  static void append(auto& to, const auto& more) { to.insert(to.end(), more.begin(), more.end()); }

  static void join(std::span<const uint32_t> exits, std::span<const uint32_t> entries,
                   std::vector<Edge>& edges) {
    for (const uint32_t from : exits) {
      for (const uint32_t to : entries) edges.push_back({from, to});
    }
  }

  [[nodiscard]] bool inner(const Edge& edge) const {
    return operator_of_[edge.from] != nullptr && operator_of_[edge.from] == operator_of_[edge.to];
  }

  [[nodiscard]] Ends ends_of(const Instruction& op) const {
    Ends ends;
    for (uint32_t node = op.first_node; node < op.end_node; ++node) {
      if (!has_inner_edge_in_[node]) ends.entries.push_back(node);
      if (!has_inner_edge_out_[node]) ends.exits.push_back(node);
    }
    return ends;
  }

  const Program& program_;
  std::vector<const Instruction*> operator_of_;
  std::vector<uint32_t> part_of_;  ///< The rearranged block that holds each node, if one does.
  std::vector<bool> has_inner_edge_in_;
  std::vector<bool> has_inner_edge_out_;
  std::vector<Ends> parts_;
  std::vector<Edge> along_;
  std::vector<Edge> across_;
};

}  // namespace

Program assign_lanes(Program program, const Tuning& tuning) {
  Splicer splicer(program);
  std::vector<uint32_t> urgent;
  double total = static_cast<double>(program.nodes.size()) * tuning.node_us;
  double saved = 0;
  for (const BasicBlock& block : find_basic_blocks(program, tuning.window)) {
    std::vector<double> costs;
    for (const Instruction* op : block) {
      costs.push_back(estimate_cost(*op, program.nodes_of(*op), tuning));
      total += costs.back() - op->node_count() * tuning.node_us;
    }
    const Dag required = required_order(program, block);
    const Schedule schedule = pack_lanes(required, costs, tuning);
    const double gain = std::reduce(costs.begin(), costs.end()) - schedule.duration;
    if (gain <= 0 || std::ranges::max(schedule.lanes) == 0) continue;

    saved += gain;
    const Arrangement arranged = arrange(block, required, schedule);
    splicer.add(arranged);
    std::vector<double> arranged_costs;
    for (const uint32_t task : schedule.order) arranged_costs.push_back(costs[task]);
    add_urgent(arranged, arranged_costs, tuning.urgent_slack_us, urgent);
  }
  if (splicer.empty() || saved < tuning.least_gain * total) return program;
  program.edges = std::move(splicer).finish();
  for (const uint32_t node : urgent) program.nodes[node].urgent = true;
  return program;
}

std::vector<Edge> chain(const Program& program, std::span<const BasicBlock> blocks) {
  Splicer splicer(program);
  for (const BasicBlock& block : blocks) {
    Arrangement arranged{block, std::vector<uint32_t>(block.size()), Dag(block.size())};
    for (uint32_t task = 1; task < block.size(); ++task) arranged.dag[task] = {task - 1};
    splicer.add(arranged);
  }
  return std::move(splicer).finish();
}

Program scramble(Program program, const Tuning& tuning) {
  Splicer splicer(program);
  for (const BasicBlock& block : find_basic_blocks(program, tuning.window)) {
    const Dag required = required_order(program, block);
    const Schedule schedule = scrambled_lane(required);
    if (!std::ranges::is_sorted(schedule.order)) splicer.add(arrange(block, required, schedule));
  }
  if (!splicer.empty()) program.edges = std::move(splicer).finish();
  return program;
}

}  // namespace cudagraph_ext::detail
