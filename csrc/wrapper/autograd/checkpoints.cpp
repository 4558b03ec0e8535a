#include "checkpoints.h"

#include <ATen/cuda/CUDAGeneratorImpl.h>

#include <algorithm>

#include "../../driver/error.h"

namespace cudagraph_ext::detail {
namespace {

/// Torch's state is a seed and an offset.
Position& position_in(const at::Tensor& state) {
  return *static_cast<Position*>(state.mutable_data_ptr());
}

}  // namespace

Checkpoints::Checkpoints(SavedCheckpoints saved, const RngStates& drawn, c10::DeviceIndex device)
    : states_(std::move(saved.rng_states)),
      forget_pass_(std::move(saved.forget_pass)),
      generator_(at::cuda::detail::getDefaultCUDAGenerator(device)) {
  if (std::ranges::any_of(states_, [](auto& it) { return it.nbytes() != sizeof(Position); })) {
    throw GraphError("this torch saves a generator's state in a way that is not known");
  }
  const auto own = std::ranges::find(drawn, generator_, &RngState::generator);
  if (own != drawn.end()) index_ = own - drawn.begin();
}

// An eager pass needs states that count from the seed. A graph counts from where the generator
// stands at its launch, and its capture allows no other seed.
Checkpoints::Scope::Scope(const Checkpoints& checkpoints, const std::vector<Position>& positions,
                          Pass pass)
    : checkpoints_(checkpoints) {
  if (checkpoints.states_.empty()) return;
  const Position now = Position::of(checkpoints.generator_);
  const Position start = checkpoints.index_ ? positions[*checkpoints.index_] : now;
  for (const at::Tensor& state : pass == Pass::Replay ? Tensors() : checkpoints.states_) {
    Position& saved = position_in(state);
    if (pass == Pass::Eager) states_.push_back(saved);
    saved = {start.seed, saved.offset + (pass == Pass::Eager ? start.offset : 0)};
  }
  if (pass == Pass::Eager) return;
  present_ = now;
  start.restore(checkpoints.generator_);
}

Checkpoints::Scope::~Scope() {
  for (size_t i = 0; i < states_.size(); ++i) position_in(checkpoints_.states_[i]) = states_[i];
  if (present_) present_->restore(checkpoints_.generator_);
}

}  // namespace cudagraph_ext::detail
