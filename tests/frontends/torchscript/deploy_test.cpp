#include <ATen/ops/equal.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tanh.h>
#include <c10/core/GradMode.h>
#include <c10/cuda/CUDAGuard.h>
#include <gtest/gtest.h>

#include <atomic>
#include <thread>
#include <vector>

#include "../../../csrc/cudagraph_ext.h"
#include "../../../csrc/frontends/torchscript/script_watch.h"
#include "../../gpu.h"

namespace cudagraph_ext {
namespace {

using torch::jit::Module;

constexpr int kSettle = 8;

at::Device test_device() { return c10::cuda::device_count() > 0 ? at::kCUDA : at::kCPU; }

at::Tensor input(int64_t rows = 4) { return at::randn({rows, 16}, test_device()); }

Module layer() {
  Module module("Layer");
  module.register_parameter("weight", input(16), /*is_buffer=*/false);
  module.define("def forward(self, x):\n  return torch.mm(x, self.weight).softmax(1)\n");
  return module;
}

Module network() {
  Module module("Network");
  module.register_module("first", layer());
  module.register_module("second", layer());
  module.register_buffer("total", input().zero_());
  module.register_attribute("scale", c10::FloatType::get(), 1.0);
  module.register_attribute("verbose", c10::BoolType::get(), false);
  module.register_attribute("sizes", c10::ListType::ofInts(), std::vector<int64_t>{1, 2});
  module.define(R"(
    def forward(self, x, shift: float = 0.0):
      if self.verbose:
        print(shift)
      return self.second.forward(self.first.forward(x)) * self.scale + shift

    def split(self, xs: List[Tensor], named: Dict[str, Tensor]):
      y = self.first.forward(xs[0] + named["bias"])
      return (y, [y.sin(), xs[1].cos()], {"rows": y.size(0)})

    def accumulate(self, x):
      y = self.first.forward(x)
      self.total.add_(y)
      return y

    def pool(self, x):
      return self.first.forward(x).log_softmax(1).mean(1)

    def read(self, x):
      return self.first.forward(x) * float(x.sum())
  )");
  return module;
}

class Deploy : public testing::Test {
 protected:
  /// Compares once both have settled, and requires on a GPU that the last call was a replay.
  void expect_plain_results() {
    for (int call = 0; call < kSettle; ++call) {
      fast.forward({input()});
      plain.forward({input()});
    }
    const int64_t replays = fast.explain().replays;
    const at::Tensor x = input();
    EXPECT_TRUE(at::equal(fast.forward({x}).toTensor(), plain.forward({x}).toTensor()));
    EXPECT_EQ(fast.explain().replays - replays, x.is_cuda() ? 1 : 0) << fast.explain().str();
  }

  c10::NoGradGuard no_grad;
  Module plain = network();
  GraphedModule fast{plain};
};

TEST_F(Deploy, ReplacedWeightsAndChangedAttributesAreNeverStale) {
  expect_plain_results();
  plain.attr("first").toModule().setattr("weight", input(16));
  expect_plain_results();
  plain.setattr("scale", 3.0);
  expect_plain_results();
}

TEST_F(Deploy, KernelsAreFusedWithNoPython) {
  REQUIRE_GPU();
  for (int call = 0; call < 3 * kSettle; ++call) {
    if (call % kSettle == 0) fast.settle();
    const at::Tensor x = input();
    const at::Tensor found = fast.run_method("pool", x).toTensor();
    EXPECT_TRUE(at::equal(found, plain.run_method("pool", x).toTensor()));
  }
  const GraphStatistics statistics = fast.graphs().at(0)->statistics();
  EXPECT_LT(statistics.launched_node_count, statistics.node_count) << fast.explain().str();
}

TEST_F(Deploy, KeywordsAndContainersPassThrough) {
  for (int call = 0; call < kSettle; ++call) {
    const std::vector<at::Tensor> xs = {input(), input()};
    c10::Dict<std::string, at::Tensor> named;
    named.insert("bias", input());
    const auto result = fast.run_method("split", xs, named).toTuple();
    const auto expected = plain.run_method("split", xs, named).toTuple();
    const auto shifted = fast.forward({xs[0]}, {{"shift", 2.0}}).toTensor();
    const auto expected_shifted = plain.forward({xs[0], 2.0}).toTensor();
    if (call < kSettle / 2) continue;
    EXPECT_TRUE(at::equal(shifted, expected_shifted));
    EXPECT_TRUE(at::equal(result->elements()[0].toTensor(), expected->elements()[0].toTensor()));
    EXPECT_TRUE(at::equal(result->elements()[1].toTensorVector()[1],
                          expected->elements()[1].toTensorVector()[1]));
    EXPECT_EQ(result->elements()[2].toGenericDict().at("rows").toInt(), 4);
  }
  EXPECT_EQ(fast.graphs().size(), test_device().is_cuda() ? 2 : 0) << fast.explain().str();
}

TEST_F(Deploy, BadArgumentsAreErrors) {
  EXPECT_THROW(fast.forward({}), c10::Error);
  EXPECT_THROW(fast.run_method("missing"), c10::Error);
  EXPECT_THROW(GraphedFunction(nullptr), std::invalid_argument);
  GraphedOptions options;
  options.warmup = 0;
  EXPECT_THROW(GraphedModule(plain, options), std::invalid_argument);
}

TEST_F(Deploy, CopiesShareOneWrapper) {
  const std::vector<GraphedModule> copies(2, fast);
  for (const auto& copy : copies) copy.forward({input()});
  EXPECT_EQ(fast.explain().calls, 2);
}

/// A watch on a module ignores the call that it is checked for.
struct NoCall : detail::Frontend, detail::Call {
  NoCall() : Call(static_cast<Frontend&>(*this)) {}
  void run() override {}
  void run_with(at::TensorList) override {}
  bool changed_arguments() override { return false; }
  detail::Result take_result(detail::Watch&) override { return {}; }
  void set_result(const detail::ResultShape&, at::TensorList) override {}
  detail::Tensors result_tensors(detail::Watch&) override { return {}; }
  detail::Tensors peek_result() override { return {}; }
  std::shared_ptr<detail::Watch> watch() override { return nullptr; }
  std::unique_ptr<detail::EffectMonitor> make_monitor() override { return nullptr; }
  void warn(const std::string&) override {}
};

TEST_F(Deploy, AWatchNamesTheAttributeThatChanged) {
  NoCall call;
  const auto watch = detail::watch_script_module(plain);
  EXPECT_EQ(watch->tensors().size(), 3);

  plain.attr("sizes").toIntList().set(1, 5);
  EXPECT_EQ(watch->check(call), detail::Match::Differs);
  EXPECT_EQ(watch->difference().cause, "self.sizes[1]");
  plain.setattr("sizes", std::vector<int64_t>{1, 2});
  EXPECT_EQ(watch->check(call), detail::Match::Holds);

  plain.attr("sizes").toIntList().push_back(3);
  EXPECT_EQ(watch->check(call), detail::Match::Differs);
  plain.attr("sizes").toIntList().pop_back();
  EXPECT_EQ(watch->check(call), detail::Match::Holds);

  plain.attr("second").toModule().setattr("weight", input(16));
  EXPECT_EQ(watch->check(call), detail::Match::Gone);
  EXPECT_EQ(watch->difference().cause, "self.second.weight");
}

TEST_F(Deploy, AWatchSeesChangesThatLeaveTheOwnersBytesAsTheyWere) {
  NoCall call;
  c10::Dict<std::string, int64_t> counts;
  counts.insert("seen", 1);
  Module child = plain.attr("first").toModule();
  child.register_attribute("counts", c10::IValue(counts).type(), counts);
  const c10::List<int64_t> inner({1});
  const c10::IValue pair = c10::ivalue::Tuple::create(inner, 2);
  child.register_attribute("pair", pair.type(), pair);
  const Module guest = layer();
  plain.register_attribute("guests", c10::ListType::create(guest.type()), [&] {
    c10::impl::GenericList guests(guest.type());
    guests.push_back(guest._ivalue());
    return guests;
  }());
  const auto watch = detail::watch_script_module(plain);
  const auto change = [&] {
    return watch->check(call) == detail::Match::Holds ? "" : watch->difference().cause;
  };
  EXPECT_EQ(change(), "");

  counts.insert_or_assign("seen", 2);
  EXPECT_EQ(change(), "self.first.counts[seen]");
  counts.insert_or_assign("seen", 1);
  inner.set(0, 3);
  EXPECT_EQ(change(), "self.first.pair[0][0]");
  inner.set(0, 1);
  EXPECT_EQ(change(), "");
  guest._ivalue()->setAttr("weight", input(16));
  EXPECT_EQ(change(), "self.guests[0].weight");
}

TEST_F(Deploy, APrintIsAnObjectionOnlyWhileItsFlagIsOn) {
  EXPECT_FALSE(detail::watch_script_module(plain)->objection());
  plain.setattr("verbose", true);
  EXPECT_EQ(detail::watch_script_module(plain)->objection().value_or(Reason{}).cause, "prints");
}

TEST_F(Deploy, StateThatContainsItselfIsAnObjection) {
  c10::impl::GenericList list(c10::AnyType::get());
  list.push_back(list);
  list.push_back(list);
  plain.register_attribute("loop", c10::ListType::create(c10::AnyType::get()), list);
  const Reason reason = detail::watch_script_module(plain)->objection().value_or(Reason{});
  EXPECT_NE(reason.cause.find("contains itself"), std::string::npos);
  list.clear();
}

TEST_F(Deploy, AFunctionIsPaddedByTheNumberOfItsArgument) {
  const auto compute = [](const std::vector<at::Tensor>& in) -> std::vector<at::Tensor> {
    return {at::tanh(in[0]).add(1)};
  };
  GraphedOptions options;
  options.pad = {{.arguments = {{.position = 0}}, .dim = 0}};
  const GraphedFunction function(compute, options);
  for (int64_t rows = 49; rows <= 64; ++rows) {
    const at::Tensor x = input(rows);
    EXPECT_TRUE(at::equal(function({x})[0], compute({x})[0]));
  }
  function.settle();
  EXPECT_EQ(function.graphs().size(), test_device().is_cuda() ? 1 : 0) << function.explain().str();
}

TEST_F(Deploy, AFunctionReturnsFreshResults) {
  const at::Tensor weight = input(16);
  const auto compute = [&](const std::vector<at::Tensor>& in) -> std::vector<at::Tensor> {
    return {at::tanh(at::mm(in[0], weight)), in[0].add(in[1])};
  };
  const GraphedFunction function(compute);
  std::vector<std::vector<at::Tensor>> inputs;
  std::vector<std::vector<at::Tensor>> outputs;
  for (int call = 0; call < kSettle; ++call) {
    outputs.push_back(function(inputs.emplace_back(std::vector{input(), input()})));
  }
  for (int call = 0; call < kSettle; ++call) {
    const auto expected = compute(inputs[call]);
    ASSERT_EQ(outputs[call].size(), 2);
    EXPECT_TRUE(at::equal(outputs[call][0], expected[0]));
    EXPECT_TRUE(at::equal(outputs[call][1], expected[1]));
  }
  EXPECT_EQ(function.explain().replays, weight.is_cuda() ? kSettle - 2 : 0);
}

TEST_F(Deploy, NodesAreFoundByModuleAndToggled) {
  REQUIRE_GPU();
  for (int call = 0; call < kSettle; ++call) fast.run_method("accumulate", input());
  ASSERT_EQ(fast.graphs().size(), 1) << fast.explain().str();
  const auto graph = fast.graphs()[0];
  EXPECT_FALSE(graph->nodes({.op = "aten::mm", .module = "first"}).empty());
  EXPECT_TRUE(graph->nodes({.module = "second"}).empty());
  EXPECT_EQ(graph->statistics().execution_count, fast.explain().replays);

  const at::Tensor total = plain.attr("total").toTensor();
  const at::Tensor before = total.clone();
  const NodeSelection update = graph->nodes({.op = "aten::add_"});
  update.set_enabled(false);
  fast.run_method("accumulate", input());
  EXPECT_TRUE(at::equal(total, before));
  update.set_enabled(true);
  const at::Tensor added = fast.run_method("accumulate", input()).toTensor();
  EXPECT_TRUE(at::equal(total, before.add(added)));
}

TEST_F(Deploy, AReadFromTheGpuRunsEagerlyWithAReason) {
  REQUIRE_GPU();
  for (int call = 0; call < kSettle; ++call) {
    const at::Tensor x = input();
    EXPECT_TRUE(
        at::equal(fast.run_method("read", x).toTensor(), plain.run_method("read", x).toTensor()));
  }
  const Report report = fast.explain();
  EXPECT_EQ(report.replays, 0);
  EXPECT_NE(report.str().find("reads a value from the GPU"), std::string::npos) << report.str();
}

TEST_F(Deploy, FourThreadsOnTheirOwnStreamsShareOneWrapper) {
  REQUIRE_GPU();
  constexpr int kThreads = 4;
  constexpr int kCallsEach = 2500;
  constexpr int kInputs = 50;
  // The executor settles first, so that every call below has one right answer.
  for (int call = 0; call < kSettle; ++call) plain.forward({input()});
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> expected;
  for (int i = 0; i < kInputs; ++i) {
    expected.push_back(plain.forward({inputs.emplace_back(input())}).toTensor());
  }
  c10::cuda::device_synchronize();

  std::atomic<int> right = 0;
  const auto serve = [&](int first) {
    const c10::NoGradGuard thread_no_grad;
    const c10::cuda::CUDAStreamGuard stream(c10::cuda::getStreamFromPool());
    std::vector<at::Tensor> results;
    for (int call = 0; call < kCallsEach; ++call) {
      results.push_back(fast.forward({inputs[(first + call) % kInputs]}).toTensor());
    }
    for (int call = 0; call < kCallsEach; ++call) {
      right += at::equal(results[call], expected[(first + call) % kInputs]) ? 1 : 0;
    }
  };
  std::vector<std::thread> threads;
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] { EXPECT_NO_THROW(serve(thread * 11)); });
  }
  for (auto& thread : threads) thread.join();

  EXPECT_EQ(right, kThreads * kCallsEach);
  EXPECT_GT(fast.explain().replays, kThreads * kCallsEach / 2) << fast.explain().str();
}

}  // namespace
}  // namespace cudagraph_ext
