#pragma once

#include <vector>

#include "../capture/random/rng_state.h"
#include "../compat/saved_tensors.h"
#include "observation.h"

namespace cudagraph_ext::detail {

/// What a call that is fit for capture can change, saved so that it can be run on the side. It has
/// no side effects in Python, so that is its tensors, their versions and gradients, and generators.
class Rollback {
 public:
  /// `more` is other memory at stake.
  Rollback(at::TensorList inputs, const Observation& seen, const Births& more = {});

  /// Saves a generator's position too, unless it has.
  void add(const at::Generator& generator);
  void undo();

  [[nodiscard]] const SavedTensors& values() const { return values_; }
  /// For each leaf its `.grad`, if that has been replaced, and else undefined.
  [[nodiscard]] Tensors new_gradients() const;

 private:
  void save(const at::Tensor& tensor, bool with_values = true);
  void save(const WeakStorage& weak);

  SavedTensors values_;
  std::vector<std::pair<c10::VariableVersion, uint32_t>> versions_;
  std::vector<std::pair<at::Tensor, at::Tensor>> gradients_;  ///< A leaf, and its `.grad`.
  std::vector<std::pair<at::Generator, Position>> positions_;
};

}  // namespace cudagraph_ext::detail
