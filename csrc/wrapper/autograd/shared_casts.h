#pragma once

#include <torch/csrc/autograd/function.h>

#include <memory>
#include <mutex>
#include <vector>

#include "../../trace/outside.h"

namespace cudagraph_ext::detail {

/// Where the gradient of a weight that autocast has cast leaves a tape.
struct CastExits {
  WeakTensor weight;
  at::ScalarType dtype = at::kHalf;
  size_t exit = 0;              ///< The one behind the cast.
  std::vector<size_t> uses{};   ///< Those before it, which have the cast's dtype.
  std::vector<size_t> later{};  ///< The weight's other ones that autograd reaches after `exit`.
  /// The weight's count of weak references while autocast's cache, which adds one, does not hold
  /// it.
  size_t references = 0;
};

/// All uses of a weight in one autocast block share a cast, so their gradients are added in half
/// precision. A graph makes its own, which comes to the same while nothing else in the block uses
/// the weight. Once something does, the edges of the replay's node are led to autocast's cast.
class SharedCasts {
 public:
  /// For a node that has just been given its edges, and that owns the three sequence numbers from
  /// `first_number` on. It watches operators and other replays until the block ends.
  static std::shared_ptr<SharedCasts> watch(torch::autograd::Node& node, uint64_t first_number,
                                            std::shared_ptr<std::vector<CastExits>> casts);
  /// Call it before the node runs or goes. Returns for each cast whether it is shared.
  std::vector<bool> close();

  void share(size_t cast, const at::Tensor& weight, const at::Tensor& cached);

 private:
  std::mutex mutex_;
  torch::autograd::Node* node_ = nullptr;
  uint64_t first_number_ = 0;
  std::shared_ptr<std::vector<CastExits>> casts_;
  std::vector<bool> shared_;
};

}  // namespace cudagraph_ext::detail
