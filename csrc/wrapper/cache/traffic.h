#pragma once

#include <optional>
#include <vector>

#include "../call.h"

namespace cudagraph_ext::detail {

/// How the signatures of one shape group vary, so that `explain` can say why few are replayed.
class Traffic {
 public:
  void note_call(bool replayed);
  /// Takes the inputs of a signature that is new. Returns true once, when it wants `arguments`.
  bool note_signature(at::TensorList inputs);
  std::vector<Argument> arguments;

  /// Nothing unless most calls lately were not replayed, among many signatures.
  [[nodiscard]] std::optional<Reason> complaint(bool takes_pads) const;

 private:
  struct Dimension {
    size_t input = 0;
    int64_t dim = 0;
    int64_t lowest = 0;
    int64_t highest = 0;
    uint64_t history = 0;  ///< The same for dimensions that have always been equal.
  };

  std::vector<Dimension> dimensions_;
  int64_t signatures_ = 0;
  int calls_ = 0;
  int replays_ = 0;
};

}  // namespace cudagraph_ext::detail
