#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <unordered_map>

namespace cudagraph_ext::detail {

/// What a traced call does about autocast's cache of cast weights. All threads share that cache,
/// and none must pick up a cast that a capture has yet to run.
enum class CastMode : uint8_t {
  Untouched,  ///< It uses the cache as an eager call would.
  Uncached,   ///< Every use of a weight has its own cast, which only gradients could tell.
  Emptied,    ///< It starts with an empty cache, and leaves it empty.
  Private,    ///< The uses of a weight share a cast, which is not in the cache.
};

/// Whether a cast that is made now would stay in the cache once the current call has returned.
bool casts_outlive_call();

/// Whether autocast keeps the cast of such a tensor.
bool is_cached_by_autocast(const at::Tensor& tensor);

/// Stands in for autocast's cache while that is off.
class WeightCasts {
 public:
  /// If `weight` was cast before, makes `cast` the same as that one, in memory and to autograd.
  void share(const at::Tensor& weight, const at::Tensor& cast);
  /// By the weight.
  [[nodiscard]] const std::unordered_map<const c10::TensorImpl*, at::Tensor>& all() const {
    return casts_;
  }

 private:
  std::unordered_map<const c10::TensorImpl*, at::Tensor> casts_;
};

}  // namespace cudagraph_ext::detail
