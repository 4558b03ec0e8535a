#pragma once

#include <optional>
#include <shared_mutex>
#include <vector>

#include "capture_generators.h"

namespace cudagraph_ext::detail {

/// Gives a capture generator states of its own, where torch does not. Each is lent to the real
/// generator only while an operator that may draw is recorded, and other threads' draws wait for
/// that long; at all other times they, and `get_rng_state`, see the real state. Torch refuses a
/// draw from that state on a capturing stream.
class LentGenerators : public CaptureGenerators {
 public:
  LentGenerators(compat::TorchGraph& graph, c10::DeviceIndex device, size_t slots);
  ~LentGenerators() override;
  LentGenerators(const LentGenerators&) = delete;
  LentGenerators& operator=(const LentGenerators&) = delete;

  void begin(c10::function_ref<void()> capture_begin) override;
  void before(const RunningOperator& op) override;
  void after(const RunningOperator& op) override;
  RngStates states(bool opaque) override;

 private:
  struct Slot {
    at::Generator own;
    RngState rng;
    std::optional<at::Generator> real_state;  ///< While `own` is lent.
    uint64_t offset_when_lent = 0;
    bool drew = false;
  };

  static std::unique_ptr<at::ObserverContext> wait_at_gate(const at::RecordFunction& event);
  void lend(Slot& slot);
  void take_back(Slot& slot);
  void end_loan();

  std::vector<Slot> slots_;
  std::unique_lock<std::shared_mutex> gate_;
  const at::RecordFunction* borrower_ = nullptr;
  at::CallbackHandle other_threads_ = 0;
};

}  // namespace cudagraph_ext::detail
