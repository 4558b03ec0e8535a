#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/zeros.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "../../csrc/graph/graph.h"
#include "../../csrc/graph/registry.h"
#include "../gpu.h"

namespace cudagraph_ext::detail {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// Calls an operator of torch.ops.cudagraph_ext, with the defaults for the arguments left out.
c10::IValue call(const std::string& name, std::vector<c10::IValue> stack) {
  const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow(("cudagraph_ext::" + name).c_str(), "");
  const auto& arguments = op.schema().arguments();
  while (stack.size() < arguments.size()) stack.push_back(*arguments[stack.size()].default_value());
  op.callBoxed(stack);
  return stack.empty() ? c10::IValue() : stack.front();
}

at::Tensor counter() { return at::zeros({}, at::kCUDA); }

TEST(GraphNames, TheNewestLiveGraphAnswersToASharedName) {
  auto older = Graph::make("twice");
  auto newer = Graph::make("twice");
  EXPECT_EQ(Registry::find("twice"), newer);
  newer.reset();
  EXPECT_EQ(Registry::find("twice"), older);
  older.reset();
  EXPECT_EQ(Registry::find("twice"), nullptr);
}

TEST(GraphNames, AUniqueNameGetsANumber) {
  const auto first = Graph::make("net");
  EXPECT_EQ(Registry::add("net", Registry::Naming::Unique, {})->name(), "net_2");
}

TEST(GraphNames, AnOwnedGraphLivesUntilItIsReleased) {
  const std::weak_ptr<Graph> owned = Registry::add("owned", Registry::Naming::Owned, {});
  EXPECT_EQ(Graph::make("owned"), owned.lock());
  EXPECT_THROW(Graph::make("owned", {.capture_mode = CaptureMode::GLOBAL}), std::invalid_argument);
  EXPECT_THROW(Registry::add("owned", Registry::Naming::Exact, {}), GraphError);
  call("release", {"owned"});
  EXPECT_TRUE(owned.expired());
}

TEST(GraphNames, LiveGraphsAreListedOldestFirst) {
  const auto first = Graph::make("z");
  const auto second = Graph::make("a");
  const auto graphs = live_graphs();
  EXPECT_LT(std::ranges::find(graphs, first), std::ranges::find(graphs, second));
}

TEST(GraphOperators, AnUnknownNameIsGivenWithTheKnownOnes) {
  const auto graph = Graph::make("known");
  EXPECT_THAT([] { call("replay", {"unknown"}); },
              ThrowsMessage<GraphError>(AllOf(HasSubstr("'unknown'"), HasSubstr("'known'"))));
}

TEST(GraphOperators, AFailedReplayShowsInTheStatistics) {
  const auto graph = Graph::make("blank");
  EXPECT_THAT([] { call("replay", {"blank"}); },
              ThrowsMessage<GraphError>(HasSubstr("graph 'blank': it holds no capture")));
  const auto numbers = call("statistics", {"blank"}).toGenericDict();
  EXPECT_EQ(numbers.at("error_count").toDouble(), 1);
  EXPECT_FALSE(numbers.contains("last_executed_at"));
}

TEST(GraphOperators, AFailedCloneLeavesNoGraph) {
  const auto graph = Graph::make("blank");
  EXPECT_THROW(call("clone", {"blank", "copy"}), GraphError);
  EXPECT_EQ(Registry::find("copy"), nullptr);
}

TEST(GraphOperators, CaptureToggleAndRunAGraph) {
  REQUIRE_GPU();
  const at::Tensor x = counter();
  const at::Tensor runs = counter();
  call("capture_begin", {"step"});
  const at::Tensor y = x.add(1);
  call("region_begin", {"count"});
  runs.add_(1);
  call("region_end", {});
  call("capture_end", {"step", std::vector{x}, std::vector{y}});

  const auto run = [](double value) {
    return call("run", {"step", std::vector{counter().add(value)}}).toTensorVector().at(0);
  };
  const at::Tensor first = run(2);
  EXPECT_EQ(call("set_enabled", {"step", false, {}, {}, "count"}).toInt(), 1);
  EXPECT_EQ(run(5).item<float>(), 6);
  EXPECT_EQ(first.item<float>(), 3);
  EXPECT_EQ(runs.item<float>(), 1);
  call("release", {"step"});
}

TEST(GraphByHand, NodesAreFoundChangedAndKeptThroughANewCapture) {
  REQUIRE_GPU();
  const at::Tensor a = counter();
  const at::Tensor b = counter();
  const auto graph = Graph::make();
  const auto capture = [&](int step) {
    graph->capture([&] {
      a.add_(step);
      b.sub_(step);
    });
  };
  capture(1);
  graph->nodes({.op = "aten::sub_"}).set_enabled(false);
  EXPECT_EQ(graph->nodes().set_attribute(KernelNodeAttribute::priority(-1)), 2U);
  capture(3);
  graph->replay();

  EXPECT_EQ(a.item<float>(), 3);
  EXPECT_EQ(b.item<float>(), 0);
  EXPECT_EQ(graph->statistics().update_count, 1);
  for (const Node& node : graph->nodes()) {
    EXPECT_EQ(node.attribute(AttributeKind::PRIORITY).int_value(), -1);
    EXPECT_EQ(node.state().enabled(), node.index() == 0);
  }
}

}  // namespace
}  // namespace cudagraph_ext::detail
