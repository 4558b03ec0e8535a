#include "rng_state.h"

#include <ATen/cuda/CUDAGeneratorImpl.h>

#include <algorithm>
#include <mutex>

namespace cudagraph_ext::detail {
namespace {

/// Keeps a capture from lending the generator another state, and others from drawing.
struct Hold {
  explicit Hold(const at::Generator& generator) : lock(impl_of(generator).mutex_) {}
  std::shared_lock<std::shared_mutex> gate{generator_gate()};
  std::lock_guard<std::mutex> lock;
};

}  // namespace

at::CUDAGeneratorImpl& impl_of(const at::Generator& generator) {
  return *generator.get<at::CUDAGeneratorImpl>();
}

std::shared_mutex& generator_gate() {
  static auto* gate = new std::shared_mutex;
  return *gate;
}

void append_placeholders(const RngStates& rng_states, std::vector<Copy>& copies) {
  for (const RngState& rng : rng_states)
    copies.insert(copies.end(), {{nullptr, rng.seed, 0}, {nullptr, rng.offset, 0}});
}

void append_positions(const RngStates& rng_states, c10::SmallVectorImpl<Copy>& copies) {
  for (const RngState& rng : rng_states) {
    const Hold hold(rng.generator);
    const at::PhiloxCudaState now = impl_of(rng.generator).philox_cuda_state(rng.increment);
    copies.append(
        {{nullptr, rng.seed, now.seed_.val}, {nullptr, rng.offset, now.offset_.val - rng.drawn}});
  }
}

void take_back_positions(const RngStates& rng_states, std::span<const Copy> stores) {
  for (size_t i = 0; i < rng_states.size(); ++i) {
    const RngState& rng = rng_states[i];
    const Hold hold(rng.generator);
    const uint64_t offset = stores[2 * i + 1].value + rng.drawn;
    at::CUDAGeneratorImpl& impl = impl_of(rng.generator);
    if (impl.philox_offset_per_thread() == offset + rng.increment) {
      impl.set_philox_offset_per_thread(offset);
    }
  }
}

RngStates drawn_between(const RngStates& earlier, RngStates later) {
  for (RngState& rng : later) {
    const auto same = std::ranges::find(earlier, rng.seed, &RngState::seed);
    rng.drawn = same == earlier.end() ? 0 : same->increment;
    rng.increment -= rng.drawn;
  }
  return later;
}

bool rnn_dropout_needs_reseeding(c10::DeviceIndex device) {
  const at::Generator& generator = at::cuda::detail::getDefaultCUDAGenerator(device);
  at::CUDAGeneratorImpl& impl = impl_of(generator);
  if (!impl.reset_rnn_state()) return false;
  const Hold hold(generator);
  // Asking took the flag down, and only seeding puts it up again.
  const uint64_t offset = impl.philox_offset_per_thread();
  impl.set_current_seed(impl.current_seed());
  impl.set_philox_offset_per_thread(offset);
  return true;
}

Position Position::of(const at::Generator& generator) {
  const Hold hold(generator);
  return {impl_of(generator).current_seed(), impl_of(generator).philox_offset_per_thread()};
}

void Position::restore(const at::Generator& generator) const {
  const Hold hold(generator);
  if (impl_of(generator).current_seed() != seed) impl_of(generator).set_current_seed(seed);
  impl_of(generator).set_philox_offset_per_thread(offset);
}

}  // namespace cudagraph_ext::detail
