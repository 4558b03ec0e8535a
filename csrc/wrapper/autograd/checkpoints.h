#pragma once

#include <optional>
#include <vector>

#include "../../capture/random/rng_state.h"
#include "../call.h"

namespace cudagraph_ext::detail {

/// The generator states that activation checkpoints have saved in a tape, to draw the forward
/// pass's numbers again. They were saved in a capture, and so count from the start of its graph.
class Checkpoints {
 public:
  Checkpoints(SavedCheckpoints saved, const RngStates& drawn, c10::DeviceIndex device);

  [[nodiscard]] const at::Generator& generator() const { return generator_; }
  void forget_pass() const {
    if (forget_pass_) forget_pass_();
  }

  /// While it lives, a backward pass of one kind draws as the forward call at `positions` did.
  class Scope {
   public:
    enum class Pass : uint8_t { Eager, Capture, Replay };

    Scope(const Checkpoints& checkpoints, const std::vector<Position>& positions, Pass pass);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const Checkpoints& checkpoints_;
    std::optional<Position> present_;
    std::vector<Position> states_;
  };

 private:
  Tensors states_;
  std::function<void()> forget_pass_;
  at::Generator generator_;
  std::optional<size_t> index_;  ///< Among the generators that the forward graph draws from.
};

}  // namespace cudagraph_ext::detail
