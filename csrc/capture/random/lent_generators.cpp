#include "lent_generators.h"

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace cudagraph_ext::detail {
namespace {

/// Another thread's operator that may draw.
struct GateHold : at::ObserverContext {
  static inline thread_local bool inside = false;
  GateHold() { inside = true; }
  ~GateHold() override { inside = false; }
  std::shared_lock<std::shared_mutex> lock{generator_gate()};
};

}  // namespace

std::unique_ptr<at::ObserverContext> LentGenerators::wait_at_gate(const at::RecordFunction& event) {
  const OperatorFacts* facts = facts_of(event);
  const bool draws = facts != nullptr && facts->draws && facts->understood;
  if (!draws || GateHold::inside || capturing()) return nullptr;
  return std::make_unique<GateHold>();
}

// A state must be registered before the capture begins, when nobody knows who will draw.
LentGenerators::LentGenerators(compat::TorchGraph& graph, c10::DeviceIndex device, size_t slots)
    : slots_(slots), gate_(generator_gate(), std::defer_lock) {
  slots_[0].rng.generator = at::cuda::detail::getDefaultCUDAGenerator(device);
  for (Slot& slot : slots_) {
    slot.own = at::cuda::detail::createCUDAGenerator(device);
    graph.register_generator(slot.own);
  }
  other_threads_ = at::addGlobalCallback(
      at::RecordFunctionCallback(wait_at_gate).scopes({at::RecordScope::FUNCTION}));
}

LentGenerators::~LentGenerators() {
  for (Slot& slot : slots_) {
    if (slot.real_state) slot.rng.generator.graphsafe_set_state(*slot.real_state);
  }
  at::removeCallback(other_threads_);
}

// Left alone, `capture_begin` would claim the default generator's real state.
void LentGenerators::begin(c10::function_ref<void()> capture_begin) {
  at::Generator& generator = slots_[0].rng.generator;
  {
    // Its own operators must not stop at the gate that it holds.
    const at::DisableRecordFunctionGuard unobserved;
    const std::lock_guard gate(generator_gate());
    const at::Generator real_state = generator.graphsafe_get_state();
    generator.graphsafe_set_state(slots_[0].own);
    const auto restore = c10::make_scope_exit([&] { generator.graphsafe_set_state(real_state); });
    capture_begin();
  }
  impl_of(generator).set_philox_offset_per_thread(0);
}

// On a capturing stream a generator's offset counts from the start of the graph. It is carried
// between the two states so that checkpointing can save and restore it.
void LentGenerators::lend(Slot& slot) {
  at::CUDAGeneratorImpl& impl = impl_of(slot.rng.generator);
  slot.offset_when_lent = impl.philox_offset_per_thread();
  slot.real_state = slot.rng.generator.graphsafe_get_state();
  slot.rng.generator.graphsafe_set_state(slot.own);
  impl.set_philox_offset_per_thread(slot.offset_when_lent);
}

void LentGenerators::take_back(Slot& slot) {
  if (!slot.real_state) return;
  at::CUDAGeneratorImpl& impl = impl_of(slot.rng.generator);
  const bool in_capture = capturing();
  const uint64_t offset = in_capture ? impl.philox_offset_per_thread() : 0;
  if (in_capture && offset != slot.offset_when_lent && !slot.drew) {
    const at::PhiloxCudaState words = impl.philox_cuda_state(0);
    slot.rng.seed = words.seed_.ptr;
    slot.rng.offset = words.offset_.ptr;
    slot.drew = true;
  }
  slot.rng.generator.graphsafe_set_state(*std::exchange(slot.real_state, std::nullopt));
  if (in_capture) impl.set_philox_offset_per_thread(offset);
}

void LentGenerators::before(const RunningOperator& op) {
  if (!op.facts.draws || !capturing()) return;
  if (borrower_ == nullptr) {
    gate_.lock();
    borrower_ = &op.event;
    lend(slots_[0]);
  }
  const at::Generator generator = generator_of(op);
  if (!generator.defined()) return;
  const auto slot = std::ranges::find_if(slots_, [&](const Slot& candidate) {
    return !candidate.rng.generator.defined() || candidate.rng.generator == generator;
  });
  // With no slot left, torch refuses to draw from a generator that is not registered.
  if (slot == slots_.end() || slot->real_state) return;
  if (!slot->rng.generator.defined()) {
    slot->rng.generator = generator;
    impl_of(generator).set_philox_offset_per_thread(0);
  }
  lend(*slot);
}

void LentGenerators::after(const RunningOperator& op) {
  if (borrower_ == &op.event) end_loan();
}

void LentGenerators::end_loan() {
  if (std::exchange(borrower_, nullptr) == nullptr) return;
  for (Slot& slot : slots_) take_back(slot);
  gate_.unlock();
}

RngStates LentGenerators::states(bool) {
  end_loan();
  RngStates rng_states;
  for (Slot& slot : slots_) {
    if (!slot.drew) continue;
    slot.rng.increment = impl_of(slot.rng.generator).philox_offset_per_thread();
    rng_states.push_back(slot.rng);
  }
  return rng_states;
}

}  // namespace cudagraph_ext::detail
