#pragma once

#include <memory>
#include <vector>

#include "../../policy/cache_policy.h"
#include "../../policy/family_policy.h"
#include "../../policy/trims.h"
#include "../observation.h"
#include "traffic.h"

namespace cudagraph_ext::detail {

struct Entry;

/// The signatures that run the same code, on other sizes or numbers, in one state of the model. It
/// has what does not depend on those. The cache's lock protects it.
struct Family {
  /// The latest observation of a member. All members that follow share its watch.
  std::shared_ptr<Observation> precedent;
  std::vector<uint64_t> patterns;  ///< Those that its members have shown.
  /// Of the member with the largest inputs: their bytes, and those that its graph needs.
  size_t input_bytes = 0;
  size_t graph_bytes = 0;
  std::shared_ptr<const Trims> trims = std::make_shared<const Trims>();
  FamilyHistory history;
};

/// The signatures that differ only in sizes and numbers, in any state. The cache's lock protects
/// it.
struct ShapeGroup {
  ShapeGroupHistory history;
  StateLog states;
  std::vector<std::shared_ptr<Family>> families;  ///< The newest first.
  Traffic traffic;
  /// A graph that leaves gradients or activations alive has its own pool, and lends the gradients.
  /// Once there are more than a few of those, they share pools and hand out copies.
  std::vector<std::weak_ptr<Entry>> pool_owners;
  bool shares_pools = false;
};

}  // namespace cudagraph_ext::detail
