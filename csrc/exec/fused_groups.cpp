#include "fused_groups.h"

#include <algorithm>
#include <map>
#include <utility>

#include "../passes/dag.h"
#include "../passes/passes.h"

namespace cudagraph_ext::detail {

FusedGroups::FusedGroups(const CapturedGraph& captured, bool overlaps) : overlaps_(overlaps) {
  auto found = std::make_shared<Found>();
  if (captured.clonable()) found->survey = survey(captured);
  if (leads_forward(found->survey.program)) {
    found->grouping = find_groups(std::exchange(found->survey.program, {}));
  }
  found->group_of.assign(captured.size(), kNone);
  for (Group& group : found->grouping.groups) {
    for (const uint32_t node : group.nodes) found->group_of[node] = found->kernels.size();
    found->kernels.push_back(&CompiledKernel::of(group.kernel, captured.device()));
    group.kernel.sections = {};
  }
  in_use_.assign(found->kernels.size(), true);
  found_ = std::move(found);
}

bool FusedGroups::are_compiled(bool wait) {
  for (; compiled_ < size(); ++compiled_) {
    CompiledKernel& kernel = *found_->kernels[compiled_];
    if (wait) kernel.wait();
    if (!kernel.done()) return false;
    if (kernel.function() != nullptr) continue;
    in_use_[compiled_] = false;
    note_ = "Kernels run unfused: " + kernel.failure() + ".";
  }
  return true;
}

void FusedGroups::judge(std::span<const uint64_t> checksums, const CapturedGraph& captured) {
  for (size_t i = 0; i < size(); ++i) {
    if (!in_use_[i] || checksums[i] == 0) continue;
    in_use_[i] = false;
    const Group& group = found_->grouping.groups[i];
    note_ = "The kernels from " + captured.describe(group.nodes.front()) + " to " +
            captured.describe(group.nodes.back()) +
            " run unfused: the kernel generated for them gave other bits.";
  }
}

template <class Predicate>
bool FusedGroups::put_back_if(Predicate predicate) {
  const size_t before = used();
  for (size_t i = 0; i < size(); ++i) {
    if (in_use_[i] && predicate(found_->grouping.groups[i].nodes)) in_use_[i] = false;
  }
  return used() < before;
}

bool FusedGroups::yield_to(const std::vector<bool>& enabled) {
  return put_back_if([&](const std::vector<uint32_t>& nodes) {
    return std::ranges::any_of(nodes, [&](auto it) { return enabled[it] != enabled[nodes[0]]; });
  });
}

// A generated kernel takes a priority that all of its group's kernels have, and nothing else.
bool FusedGroups::yield_to(std::span<const NodeAttribute> attributes,
                           const CapturedGraph& captured) {
  std::map<uint32_t, std::map<cudaLaunchAttributeID, AttributeWords>> asked;
  for (const auto& [node, id, words] : attributes) asked[node][id] = words;
  return !asked.empty() && put_back_if([&](std::vector<uint32_t> nodes) {
    std::erase_if(nodes, [&](uint32_t node) { return !captured.is_kernel(node); });
    return std::ranges::any_of(nodes, [&](uint32_t node) {
      const auto& own = asked[node];
      return own != asked[nodes[0]] || own.size() > own.count(cudaLaunchAttributePriority);
    });
  });
}

bool FusedGroups::are_whole(std::span<const uint32_t> nodes) const {
  size_t given = 0;
  size_t wanted = 0;
  for (const uint32_t node : nodes) {
    const uint32_t group = found_->group_of[node];
    if (group == kNone || !in_use_[group]) continue;
    const std::vector<uint32_t>& members = found_->grouping.groups[group].nodes;
    if (node != members[0] && !std::ranges::binary_search(nodes, members[0])) return false;
    ++given;
    wanted += node == members[0] ? members.size() : 0;
  }
  return given == wanted;
}

bool FusedGroups::are_enabled(const std::vector<bool>& enabled) const {
  for (uint32_t node = 0; node < enabled.size(); ++node) {
    const uint32_t group = found_->group_of[node];
    if (!enabled[node] && group != kNone && in_use_[group]) return false;
  }
  return true;
}

void FusedGroups::put_back_disabled(const std::vector<bool>& enabled) {
  put_back_if([&](const std::vector<uint32_t>& nodes) {
    return std::ranges::any_of(nodes, [&](uint32_t node) { return !enabled[node]; });
  });
}

LaunchPlan FusedGroups::apply_to(LaunchPlan plan, std::shared_ptr<uint64_t> checksums) const {
  Choices choices{.scramble = plan.is_hurried || is_overlap_scrambled(),
                  .overlap = overlaps_ && !checksums};
  plan.fused.clear();
  for (uint32_t i = 0; i < size(); ++i) {
    if (!in_use_[i]) continue;
    const Group* group = &found_->grouping.groups[i];
    plan.fused.push_back({{found_, group},
                          found_->kernels[i]->function(),
                          {checksums, checksums ? checksums.get() + i : nullptr}});
    choices.fused.push_back(group);
  }
  plan.overlap = describe_order(improve(found_->grouping.program, choices), found_->survey);
  return plan;
}

}  // namespace cudagraph_ext::detail
