#include "toggles.h"

#include <algorithm>
#include <set>
#include <utility>
#include <variant>

#include "../ir/range_map.h"

namespace cudagraph_ext::detail {
namespace {

/// The first of the nodes [from, end) whose entry in `mask` is `value`, or `end`.
uint32_t first_with(const std::vector<bool>& mask, bool value, uint32_t from, uint32_t end) {
  while (from < end && mask[from] != value) ++from;
  return from;
}

struct Writer {
  size_t op = 0;
  uint32_t node = 0;
};

struct Starvation {
  std::pair<size_t, size_t> operators;  ///< The reader's and the writer's.
  StarvedReader nodes;
};

std::vector<Starvation> starvations(const Program& program, const std::vector<bool>& enabled) {
  std::vector<Starvation> found;
  // Memory of the graph's that holds nothing yet, with the disabled node that would have filled it.
  RangeMap<std::optional<Writer>> unwritten;
  const auto read = [&](const Access& range, size_t op, std::optional<uint32_t> node) {
    unwritten.visit(range, [&](const std::optional<Writer>& writer) {
      if (writer) found.push_back({{op, writer->op}, {node, writer->node}});
    });
  };

  for (size_t i = 0; i < program.instructions.size(); ++i) {
    const Instruction& op = program.instructions[i];
    const uint32_t on = first_with(enabled, true, op.first_node, op.end_node);
    const uint32_t off = first_with(enabled, false, op.first_node, op.end_node);
    const bool whole = on < op.end_node && off == op.end_node;
    for (const Access& access : op.accesses) {
      if (access.use != Use::Allocate) continue;
      whole ? unwritten.erase(access) : unwritten.assign(access, std::nullopt);
    }
    if (op.first_node == op.end_node) continue;

    if (const uint32_t later = first_with(enabled, true, off, op.end_node); later < op.end_node) {
      found.push_back({{i, i}, {later, off}});
    }
    for (const Access& access : op.accesses) {
      if (access.use == Use::Read && on < op.end_node) read(access, i, on);
    }
    // Which of an operator's nodes writes what is unknown, so it writes only if all are enabled.
    for (const Access& access : op.accesses) {
      if (access.use == Use::Read) continue;
      if (whole) {
        unwritten.erase(access);
      } else {
        unwritten.visit(access, [&](std::optional<Writer>& writer) {
          if (!writer) writer = Writer{i, off};
        });
      }
    }
  }
  for (const Access& result : program.results)
    read(result, program.instructions.size(), std::nullopt);
  return found;
}

}  // namespace

std::optional<StarvedReader> find_starved_reader(const Program& program,
                                                 const std::vector<bool>& before,
                                                 const std::vector<bool>& after) {
  if (std::find(after.begin(), after.end(), false) == after.end()) return std::nullopt;
  const std::vector<Starvation> now = starvations(program, after);
  if (now.empty()) return std::nullopt;

  std::set<std::pair<size_t, size_t>> accepted;
  for (const Starvation& old : starvations(program, before)) {
    accepted.insert(old.operators);
  }
  for (const Starvation& starvation : now) {
    if (!accepted.contains(starvation.operators)) return starvation.nodes;
  }
  return std::nullopt;
}

std::vector<uint32_t> dependents(const Program& program, uint32_t node_count,
                                 std::span<const uint32_t> selected) {
  std::vector<bool> chosen(node_count);
  for (const uint32_t node : selected) chosen.at(node) = true;

  RangeMap<std::monostate> derived;
  for (const Instruction& op : program.instructions) {
    for (const Access& access : op.accesses) {
      if (access.use == Use::Allocate) derived.erase(access);
    }
    if (op.first_node == op.end_node) continue;

    uint32_t first = first_with(chosen, true, op.first_node, op.end_node);
    for (const Access& access : op.accesses) {
      if (access.use != Use::Read) continue;
      derived.visit(access, [&](std::monostate) { first = op.first_node; });
    }
    std::fill(chosen.begin() + first, chosen.begin() + op.end_node, true);
    for (const Access& access : op.accesses) {
      if (access.use == Use::Read) continue;
      first < op.end_node ? derived.assign(access, {}) : derived.erase(access);
    }
  }

  std::vector<uint32_t> nodes;
  for (uint32_t node = 0; node < node_count; ++node) {
    if (chosen[node]) nodes.push_back(node);
  }
  return nodes;
}

}  // namespace cudagraph_ext::detail
