#include "capture_generators.h"

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>

#include "../../driver/error.h"
#include "../../driver/streams.h"
#include "lent_generators.h"

namespace cudagraph_ext::detail {
namespace {

/// Reads the state that torch keeps for each generator in this capture. On a capturing stream, a
/// generator's offset counts from the start of the graph.
class TorchGenerators : public CaptureGenerators {
 public:
  TorchGenerators(compat::TorchGraph& graph, c10::DeviceIndex device)
      : graph_(graph), device_(device) {
    graph_.reserve_generator_states();
  }

  void begin(c10::function_ref<void()> capture_begin) override {
    capture_begin();
    admit(at::cuda::detail::getDefaultCUDAGenerator(device_));
  }

  void before(const RunningOperator& op) override {
    const at::Generator generator = generator_of(op);
    if (generator.defined() && capturing()) admit(generator);
  }

  // The offset may be set back before the end, as by checkpointing.
  void after(const RunningOperator& op) override {
    if (op.facts.draws && capturing()) read_offsets();
  }

  RngStates states(bool opaque) override {
    if (graph_.generator_count() > slots_.size()) {
      throw CaptureError(
          "a generator was used that no operator was given, so every replay would draw the same "
          "numbers from it");
    }
    read_offsets();
    RngStates rng_states;
    for (const Slot& slot : slots_) {
      if (slot.drew || opaque) rng_states.push_back(slot.rng);
    }
    return rng_states;
  }

 private:
  struct Slot {
    RngState rng;
    bool drew = false;
  };

  void admit(const at::Generator& generator) {
    const Allocations::Unheard unheard;
    graph_.admit(generator);
    const at::PhiloxCudaState words = impl_of(generator).philox_cuda_state(0);
    // Two generators may share one state.
    const auto same = [&](const Slot& slot) { return slot.rng.seed == words.seed_.ptr; };
    if (std::ranges::none_of(slots_, same)) {
      slots_.push_back({{generator, words.seed_.ptr, words.offset_.ptr}});
    }
  }

  void read_offsets() {
    for (Slot& slot : slots_) {
      slot.rng.increment = impl_of(slot.rng.generator).philox_offset_per_thread();
      slot.drew |= slot.rng.increment > 0;
    }
  }

  compat::TorchGraph& graph_;
  c10::DeviceIndex device_;
  std::vector<Slot> slots_;
};

}  // namespace

std::unique_ptr<CaptureGenerators> CaptureGenerators::make(compat::TorchGraph& graph,
                                                           c10::DeviceIndex device,
                                                           std::optional<size_t> most) {
  if (compat::kGraphsShareGeneratorState) {
    constexpr size_t kMost = compat::TorchGraph::kMostGenerators;
    return std::make_unique<LentGenerators>(graph, device, std::min(most.value_or(kMost), kMost));
  }
  return std::make_unique<TorchGenerators>(graph, device);
}

at::Generator CaptureGenerators::generator_of(const RunningOperator& op) {
  return detail::generator_of(op.facts, arguments_of(op.facts, op.event));
}

bool CaptureGenerators::capturing() { return is_capturing(c10::cuda::getCurrentCUDAStream()); }

}  // namespace cudagraph_ext::detail
