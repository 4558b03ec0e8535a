#include "checks.h"

#include <algorithm>

#include "../ir/range_map.h"
#include "../ir/words.h"

namespace cudagraph_ext::detail {
namespace {

/// A kernel fails where an index is out of range, and a few assert something of their values.
bool may_fail(const Instruction& op) {
  bool indexes = false;
  for_each_view(op.operands, [&](const View& view) { indexes |= view.dtype.starts_with("int"); });
  return indexes || !op.understood || std::ranges::any_of(op.inner, may_fail) ||
         has_one_of(op.name,
                    {"assert", "scatter", "multinomial", "bernoulli", "poisson", "cross_entropy"});
}

}  // namespace

bool is_constant(std::span<const Instruction> instructions, const Access& range) {
  RangeMap<bool> constant;
  constant.assign({0, UINTPTR_MAX}, false);
  const auto holds = [&](const Access& access) {
    bool all = true;
    constant.visit(access, [&](bool piece) { all &= piece; });
    return all;
  };
  for (const Instruction& op : instructions) {
    if (!op.understood) return false;
    const auto is_own = [&](const Access& access) {
      return std::ranges::any_of(op.accesses, [&](const Access& it) {
        return it.use == Use::Allocate && it.begin <= access.begin && access.end <= it.end;
      });
    };
    const bool follows = op.node_count() > 0 && std::ranges::all_of(op.accesses, [&](auto& it) {
                           return it.use != Use::Read || is_own(it) || holds(it);
                         });
    // A write may leave gaps, which stay what they were.
    for (const Access& access : op.accesses) {
      if (access.use == Use::Allocate || (access.use == Use::Write && !follows)) {
        constant.assign(access, follows);
      }
    }
  }
  return holds(range);
}

Program share_waits(Program program) {
  std::vector<Stop> kept;
  for (const Stop& stop : program.stops) {
    const auto is_risk = [&](const Instruction& op) {
      return op.end_node > kept.back().node && op.first_node < stop.node && op.node_count() > 0 &&
             !is_one_of(op.name, {"aten::item", "aten::is_nonzero"}) && may_fail(op);
    };
    if (stop.kind == Stop::Kind::Check && !kept.empty() &&
        std::ranges::none_of(program.instructions, is_risk)) {
      kept.pop_back();
    }
    kept.push_back(stop);
  }
  program.stops = std::move(kept);
  return program;
}

}  // namespace cudagraph_ext::detail
