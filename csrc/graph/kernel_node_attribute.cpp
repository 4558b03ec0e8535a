#include "kernel_node_attribute.h"

#include <stdexcept>
#include <utility>

#include "spelling.h"

namespace cudagraph_ext {

KernelNodeAttribute KernelNodeAttribute::priority(int64_t priority) {
  if (!std::in_range<int32_t>(priority)) {
    throw std::invalid_argument("priority " + std::to_string(priority) +
                                " is out of range on every device; see priority_range()");
  }
  return {AttributeKind::PRIORITY, {static_cast<int32_t>(priority), 0, 0}};
}

KernelNodeAttribute KernelNodeAttribute::cluster_dimension(int64_t x, int64_t y, int64_t z) {
  for (const int64_t size : {x, y, z}) {
    if (size < 1 || !std::in_range<int32_t>(size)) {
      throw std::invalid_argument(
          "a cluster dimension must be three positive 32-bit numbers; found " +
          detail::spell(std::array{x, y, z}));
    }
  }
  return {AttributeKind::CLUSTER_DIMENSION,
          {static_cast<int32_t>(x), static_cast<int32_t>(y), static_cast<int32_t>(z)}};
}

KernelNodeAttribute KernelNodeAttribute::cluster_scheduling_policy(ClusterSchedulingPolicy policy) {
  return detail::AttributeCodec::decode(
      static_cast<int64_t>(AttributeKind::CLUSTER_SCHEDULING_POLICY),
      {static_cast<int32_t>(policy), 0, 0});
}

KernelNodeAttribute KernelNodeAttribute::cooperative(bool enabled) {
  return {AttributeKind::COOPERATIVE, {enabled ? 1 : 0, 0, 0}};
}

bool KernelNodeAttribute::cooperative_enabled() const {
  return kind_ == AttributeKind::COOPERATIVE && words_[0] != 0;
}

ClusterSchedulingPolicy KernelNodeAttribute::cluster_scheduling_policy_preference() const {
  return kind_ == AttributeKind::CLUSTER_SCHEDULING_POLICY
             ? static_cast<ClusterSchedulingPolicy>(words_[0])
             : ClusterSchedulingPolicy::DEFAULT;
}

std::string KernelNodeAttribute::str() const {
  switch (kind_) {
    case AttributeKind::COOPERATIVE:
      return words_[0] != 0 ? "cooperative(True)" : "cooperative(False)";
    case AttributeKind::CLUSTER_DIMENSION:
      return "cluster_dimension" + detail::spell(words_);
    case AttributeKind::CLUSTER_SCHEDULING_POLICY:
      return "cluster_scheduling_policy(" +
             detail::in_quotes(detail::kNames<ClusterSchedulingPolicy>[words_[0]]) + ")";
    default:
      return "priority(" + std::to_string(words_[0]) + ")";
  }
}

KernelNodeAttribute detail::AttributeCodec::decode(int64_t kind, std::array<int32_t, 3> words) {
  const auto is = [&](AttributeKind other) { return kind == static_cast<int64_t>(other); };
  const auto [first, second, third] = words;
  const bool single = second == 0 && third == 0;
  const auto policies = std::ssize(kNames<ClusterSchedulingPolicy>);
  if ((is(AttributeKind::PRIORITY) && single) ||
      (is(AttributeKind::COOPERATIVE) && single && (first == 0 || first == 1)) ||
      (is(AttributeKind::CLUSTER_SCHEDULING_POLICY) && single && first >= 0 && first < policies) ||
      (is(AttributeKind::CLUSTER_DIMENSION) && first >= 0 && second >= 0 && third >= 0)) {
    return {static_cast<AttributeKind>(kind), words};
  }
  throw std::invalid_argument("no kernel node attribute has kind " + std::to_string(kind) +
                              " and value " + spell(words));
}

}  // namespace cudagraph_ext
