// The parts of training that need no graph, on tensors of the CPU.

#include "../../../csrc/wrapper/autograd/tape.h"

#include <ATen/SequenceNumber.h>
#include <ATen/TensorOperators.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/generated/variable_factories.h>

#include "../../../csrc/trace/tracing.h"
#include "../../../csrc/wrapper/autograd/autograd_graph.h"
#include "../../../csrc/wrapper/autograd/gradients.h"
#include "../../../csrc/wrapper/autograd/inner_results.h"

namespace cudagraph_ext::detail {
namespace {

namespace autograd = torch::autograd;

at::Tensor new_leaf() { return torch::ones({2}).requires_grad_(); }

/// A forward call that writes two buffers, and saves one of them.
class TapeWithBuffers : public testing::Test {
 protected:
  TapeWithBuffers() {
    const Outside before = outside_of({weight, scale, count});
    const uint64_t first_number = at::sequence_number::peek();
    count.add_(1);
    const at::Tensor result = weight * scale.mul_(2);
    tape = std::make_unique<Tape>(result, std::vector<size_t>{0}, at::TensorList(), before,
                                  first_number, std::nullopt);
    tape->cut({});
    stamps = tape->stamp({}, result);
  }

  static Outside outside_of(at::TensorList tensors) {
    const Tracing tracing(nullptr);
    Footprint footprint(tracing->allocations());
    for (const at::Tensor& tensor : tensors) footprint.use(tensor, false, nullptr);
    return footprint.outside();
  }

  at::Tensor gradient() { return tape->run(torch::ones({2}), {Tape::Route::Own}, stamps)[0]; }

  at::Tensor weight = new_leaf();
  at::Tensor scale = torch::ones({2});
  at::Tensor count = torch::zeros({});
  std::unique_ptr<Tape> tape;
  Tape::Stamps stamps;
};

TEST_F(TapeWithBuffers, ABufferThatNoNodeHasSavedMayChange) {
  count.add_(1);
  EXPECT_TRUE(tape->unchanged(stamps));
  EXPECT_FALSE(tape->uses_rewritten(stamps, outside_of(scale)));
  EXPECT_TRUE(gradient().equal(scale));
}

TEST_F(TapeWithBuffers, ASavedBufferThatChangesIsAutogradsError) {
  scale.mul_(2);
  EXPECT_TRUE(tape->uses_rewritten(stamps, outside_of(scale)));
  EXPECT_THROW(gradient(), c10::Error);

  stamps = tape->stamp({}, torch::ones({2}));  // As by the next forward call.
  EXPECT_FALSE(tape->uses_rewritten(stamps, outside_of(scale)));
  EXPECT_TRUE(gradient().equal(scale));
}

struct MarksDirty : autograd::Function<MarksDirty> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& tensor) {
    context->mark_dirty({tensor});
    return tensor.add_(1);
  }
  static autograd::variable_list backward(autograd::AutogradContext*,
                                          autograd::variable_list gradients) {
    return gradients;
  }
};

TEST(TorchsOwnNodes, DoNotIncludeAUsersFunctionOnAView) {
  const at::Tensor assigned = new_leaf() * 2;
  assigned[0].copy_(new_leaf()[1]);
  EXPECT_TRUE(is_torchs_own(*assigned.grad_fn()));
  assigned[0].mul_(2);
  EXPECT_TRUE(is_torchs_own(*assigned.grad_fn()));
  MarksDirty::apply(assigned[0]);
  EXPECT_FALSE(is_torchs_own(*assigned.grad_fn()));
}

TEST(InnerResults, ARequestIsFoundWhereAnotherResultHasAGradient) {
  const at::Tensor leaf = new_leaf();
  const at::Tensor inner = torch::ones({2});
  const at::Tensor outer = torch::ones({2});
  const auto node = compat::make_node<IdentityNode>();
  for (const at::Tensor& result : {inner, outer}) {
    node->add_next_edge(autograd::impl::gradient_edge(leaf));
    autograd::set_history(result, node);
  }
  int found = 0;
  on_inner_request(*node, {0}, [&] { ++found; });
  const auto finds = [&](const at::Tensor& loss, const autograd::variable_list& wanted) {
    autograd::grad({loss.sum()}, wanted, {}, true, false, true);
    return std::exchange(found, 0) > 0;
  };
  EXPECT_TRUE(finds(inner + outer, {inner}));
  EXPECT_TRUE(finds(outer, {inner}));
  EXPECT_TRUE(finds(outer, {inner, leaf}));
  EXPECT_FALSE(finds(inner, {inner}));
  EXPECT_FALSE(finds(inner + outer, {outer, leaf}));
}

TEST(GradientGuards, OneThatIsDroppedMayBeMissingUnlessTheCallHasAsked) {
  for (const bool asked : {false, true}) {
    const at::Tensor leaf = new_leaf();
    leaf.mutable_grad() = torch::ones({2});
    const Tracing tracing(nullptr);
    Footprint footprint(tracing->allocations());
    Gradients gradients({WeakTensor(leaf.getIntrusivePtr())}, footprint, asked);
    leaf.mutable_grad() = torch::zeros({2});
    Tensors outputs;
    gradients.settle(footprint, true, outputs, {});
    gradients.rewind();
    EXPECT_TRUE(gradients.hold());
    leaf.mutable_grad().reset();
    EXPECT_EQ(gradients.hold(), !asked);
  }
}

}  // namespace
}  // namespace cudagraph_ext::detail
