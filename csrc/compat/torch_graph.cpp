#include "torch_graph.h"

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <mutex>

namespace cudagraph_ext::detail::compat {

void TorchGraph::register_generator([[maybe_unused]] const at::Generator& generator) {
#if CUDAGRAPH_EXT_TORCH < 214
  register_generator_state(generator);
#endif
}

#if CUDAGRAPH_EXT_TORCH == 212 || CUDAGRAPH_EXT_TORCH == 213

// These make states only at the start of a capture, when nobody knows who will draw. The words
// cannot come from the pool, where an earlier operator may use the same block.
void TorchGraph::reserve_generator_states() {
  const auto options = at::TensorOptions(at::kCUDA).dtype(at::kLong);
  spare_words_ = at::empty({2 * kMostGenerators, 1}, options).unbind();
}

void TorchGraph::admit(const at::Generator& generator) {
  register_generator(generator);
  for (const auto& [state, _] : captured_generator_states_) {
    const std::lock_guard lock(state->capture_states_mutex_);
    if (state->capture_states_.count(capture_id_) > 0) continue;
    auto words = c10::make_intrusive<at::CUDAGeneratorCaptureState>();
    words->rng_state_seed_extragraph_ = spare_words_.at(2 * generator_count() - 2);
    words->rng_state_offset_extragraph_ = spare_words_.at(2 * generator_count() - 1);
    state->capture_states_[capture_id_] = std::move(words);
  }
}

#else

void TorchGraph::reserve_generator_states() {}

// Torch makes the state when it is first read.
void TorchGraph::admit(const at::Generator& generator) {
  generator.get<at::CUDAGeneratorImpl>()->philox_offset_per_thread();
}

#endif

size_t TorchGraph::generator_count() const {
#if CUDAGRAPH_EXT_TORCH < 216
  return captured_generator_states_.size();
#else
  return std::ranges::count_if(captured_generator_states_,
                               [](const auto& entry) { return entry.generator_state.defined(); });
#endif
}

void TorchGraph::end_quietly() {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  capture_end();
}

}  // namespace cudagraph_ext::detail::compat
