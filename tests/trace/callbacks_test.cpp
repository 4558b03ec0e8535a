#include <gtest/gtest.h>

#include <ATen/ops/ones.h>

#include "../../csrc/trace/tracing.h"

namespace cudagraph_ext::detail {
namespace {

/// Dispatches as torch does when a capture first reads a generator's offset.
struct DispatchingProbe : Probe {
  void before(const RunningOperator&) override { dispatch(); }
  void after(const RunningOperator&) override { dispatch(); }
  void before_backward() override {}
  void on_stream_change() override {}
  [[nodiscard]] bool is_hidden() const override { return false; }
  std::string begin_read(Extent, std::span<const OutsideStorage>) override { return {}; }
  bool feign_read(Extent, const std::string&) override { return false; }
  void end_read() override {}
  void on_objection() override {}
  std::optional<uint32_t> node_count(std::optional<uint32_t>) override { return std::nullopt; }
  std::vector<uintptr_t> addresses(uint32_t) override { return {}; }
  std::vector<uintptr_t> pointers(uint32_t) override { return {}; }

  void dispatch() {
    ++calls;
    if (std::exchange(locked, true)) {
      ++deadlocks;
      return;
    }
    at::ones(1);
    locked = false;
  }

  bool locked = false;
  int calls = 0;
  int deadlocks = 0;
};

TEST(Tracer, DoesNotEnterItsCallbackAgainWhenTorchDispatchesInsideIt) {
  const at::Tensor tensor = at::ones(4);
  DispatchingProbe probe;
  {
    const Tracing tracing(nullptr, &probe, CastMode::Uncached);
    tensor.neg_();
  }
  EXPECT_GE(probe.calls, 2);
  EXPECT_EQ(probe.deadlocks, 0);
}

TEST(Tracer, DoesNotClaimToKnowAnOperandThatIsNegatedLazily) {
  const at::Tensor negated = at::ones(4)._neg_view();
  const Tracing tracing(nullptr, nullptr, CastMode::Uncached);
  negated.sin();
  const std::vector<Instruction>& instructions = tracing->trace().instructions;
  ASSERT_EQ(instructions.size(), 1);
  EXPECT_FALSE(instructions[0].understood);
}

}  // namespace
}  // namespace cudagraph_ext::detail
