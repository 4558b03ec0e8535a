#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "../../csrc/trace/tracing.h"

namespace cudagraph_ext::detail {
namespace {

class WithDeterministicAlgorithms : public testing::Test {
 protected:
  WithDeterministicAlgorithms() { at::globalContext().setDeterministicAlgorithms(true, false); }
  ~WithDeterministicAlgorithms() override {
    at::globalContext().setDeterministicAlgorithms(false, false);
  }

  /// The result stays alive meanwhile, as one that is saved for a backward pass does.
  static bool writes_outside(c10::function_ref<at::Tensor()> call) {
    Tracing tracing(nullptr);
    const at::Tensor result = call();
    tracing.stop();
    return std::ranges::any_of(tracing->footprint().outside().storages, &OutsideStorage::written);
  }
};

TEST_F(WithDeterministicAlgorithms, ANewCpuTensorIsTheCallsOwn) {
  const at::Tensor held = at::empty({2});
  EXPECT_FALSE(writes_outside([] { return at::empty({2}); }));
  EXPECT_FALSE(writes_outside([&] { return at::empty_like(held); }));
  EXPECT_FALSE(writes_outside([] { return at::scalar_tensor(3, at::kLong); }));
}

TEST_F(WithDeterministicAlgorithms, AWriteToAnOlderCpuTensorIsSeen) {
  at::Tensor held = at::empty({});
  EXPECT_TRUE(writes_outside([&] { return held.fill_(at::scalar_tensor(3)); }));
  EXPECT_TRUE(writes_outside([&] { return at::scalar_tensor_out(held, 3); }));
}

}  // namespace
}  // namespace cudagraph_ext::detail
