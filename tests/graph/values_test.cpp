#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>

#include "../../csrc/graph/debug_print_options.h"
#include "../../csrc/graph/options.h"
#include "../../csrc/graph/selector.h"
#include "../../csrc/graph/spelling.h"
#include "../../csrc/graph/toggle_mask.h"
#include "../../csrc/ir/text.h"

namespace cudagraph_ext::detail {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

BackendOptions from_environment(const std::map<std::string, const char*>& variables) {
  return options_from(
      [&](const char* name) { return variables.contains(name) ? variables.at(name) : nullptr; });
}

TEST(Options, AnEmptyVariableLeavesTheDefault) {
  EXPECT_EQ(from_environment({{"CUDAGRAPH_EXT_ENABLE_CUDA_GRAPHS", ""}}), BackendOptions());
}

TEST(Options, VariablesAreReadInAnyLetterCase) {
  const BackendOptions expected = {
      .enable_memory_pooling = false,
      .log_kernel_launches = true,
      .default_stream_priority = -1,
      .device_selection_strategy = DeviceSelectionStrategy::FASTEST_CLOCK};
  EXPECT_EQ(from_environment({{"CUDAGRAPH_EXT_ENABLE_MEMORY_POOLING", "Off"},
                              {"CUDAGRAPH_EXT_LOG_KERNEL_LAUNCHES", " TRUE "},
                              {"CUDAGRAPH_EXT_DEFAULT_STREAM_PRIORITY", "-1"},
                              {"CUDAGRAPH_EXT_DEVICE_SELECTION_STRATEGY", "Fastest_Clock"}}),
            expected);
}

TEST(Options, ABadVariableIsNamedWithTheGoodValues) {
  const auto refused = [](const char* variable, const char* value, const char* hint) {
    EXPECT_THAT(
        [&] {
          from_environment({{variable, value}});
        },
        ThrowsMessage<std::invalid_argument>(AllOf(HasSubstr(variable), HasSubstr(hint))));
  };
  refused("CUDAGRAPH_EXT_ENABLE_CUDA_GRAPHS", "maybe", "true, false");
  refused("CUDAGRAPH_EXT_DEVICE_SELECTION_STRATEGY", "best", "most_memory");
  refused("CUDAGRAPH_EXT_PREFERRED_DEVICE_ID", "1x", "integer");
  refused("CUDAGRAPH_EXT_PREFERRED_DEVICE_ID", "-1", "from 0");
  refused("CUDAGRAPH_EXT_DEFAULT_STREAM_PRIORITY", "1", "lowest");
}

TEST(Options, ARefusedConfigurationChangesNothing) {
  const BackendOptions before = options();
  EXPECT_THROW(configure({.log_kernel_launches = true, .preferred_device_id = -1}),
               std::invalid_argument);
  EXPECT_EQ(options(), before);
}

TEST(Options, AReaderKeepsTheValuesThatItSaw) {
  const BackendOptions& before = current_options();
  BackendOptions changed = before;
  changed.enable_multi_device = !before.enable_multi_device;
  configure(changed);
  EXPECT_EQ(current_options(), changed);
  EXPECT_NE(before, changed);
  configure(before);
  EXPECT_EQ(&current_options(), &before);
}

TEST(DebugPrintOptions, FlagsAndFieldsAgree) {
  for (uint32_t bit = 0; bit < 16; ++bit) {
    EXPECT_EQ(DebugPrintOptions::from_flags(1U << bit).flags(), 1U << bit);
  }
  EXPECT_EQ((DebugPrintOptions{.verbose = true, .handles = true}).flags(), 1U | 1U << 10);
  EXPECT_TRUE(DebugPrintOptions::from_flags(1 << 15).conditional_node_params);
  EXPECT_THROW(DebugPrintOptions::from_flags(1 << 16), std::invalid_argument);
  EXPECT_THROW(DebugPrintOptions::from_flags(-1), std::invalid_argument);
}

TEST(KernelNodeAttribute, ItsSavedFormGivesItBack) {
  for (const auto& value :
       {KernelNodeAttribute::priority(-3), KernelNodeAttribute::cooperative(true),
        KernelNodeAttribute::cluster_dimension(4, 2),
        KernelNodeAttribute::cluster_scheduling_policy(ClusterSchedulingPolicy::SPREAD)}) {
    const auto kind = static_cast<int64_t>(value.attribute());
    EXPECT_EQ(AttributeCodec::decode(kind, AttributeCodec::words(value)), value) << value.str();
  }
}

TEST(KernelNodeAttribute, ADamagedSavedFormIsRefused) {
  EXPECT_THROW(AttributeCodec::decode(3, {0, 0, 0}), std::invalid_argument);
  EXPECT_THROW(AttributeCodec::decode(5, {3, 0, 0}), std::invalid_argument);
  EXPECT_THROW(AttributeCodec::decode(4, {2, -1, 1}), std::invalid_argument);
}

TEST(Spelling, ControlCharactersCannotStartANewLogLine) {
  EXPECT_EQ(in_quotes("a\nb\x1b[0m"), "'a\\nb\\x1b[0m'");
}

TEST(Selector, OnlyEqualSelectorsHaveEqualKeys) {
  const std::vector<std::shared_ptr<const Selector>> selectors = {
      Selector::make({}),
      Selector::make({}, /*dependents=*/true),
      Selector::make({.op = ""}),
      Selector::make({.op = "a"}),
      Selector::make({.module = "a"}),
      Selector::make({.op = "a", .module = "b"}),
      Selector::make({.op = "a:1:b"}),
      Selector::make({.index = 1})};
  for (const auto& one : selectors) {
    for (const auto& other : selectors) EXPECT_EQ(one->key == other->key, one == other);
  }
}

/// Node 0 writes new memory that node 1 reads; node 2 updates outside memory in place.
class Toggling : public testing::Test {
 protected:
  void set(uint32_t index, bool enabled, bool forced = false) {
    mask_.set(Selector::make({.index = index}), std::array{index}, enabled, forced);
  }
  std::optional<StarvedReader> starved_by(uint32_t index, bool enabled) {
    return mask_.starved_by(std::array{index}, enabled);
  }

  Program program_ = parse(R"(
    0: f() nodes 0..1 allocates 8..16
    1: g() nodes 1..2 reads 8..16 allocates 16..24
    2: h() nodes 2..3 reads 32..40 writes 32..40)");
  ToggleMask mask_{3, program_};
};

TEST_F(Toggling, ARememberedVerdictHoldsOnlyForTheMaskThatItWasMadeFor) {
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(starved_by(0, false), (StarvedReader{.reader = 1, .writer = 0}));
    set(1, false);
    EXPECT_EQ(starved_by(0, false), std::nullopt);
    set(0, false);
    EXPECT_NE(starved_by(1, true), std::nullopt);
    set(0, true);
    EXPECT_EQ(starved_by(1, true), std::nullopt);
    set(1, true);
  }
}

TEST_F(Toggling, RepeatedTogglesKeepOneRuleEachInTheOrderOfTheirLastUse) {
  set(2, true);
  for (int round = 0; round < 100; ++round) {
    set(1, false);
    set(2, round % 2 == 0);
  }
  set(1, false);
  const std::vector<ToggleRule> rules = mask_.rules();
  ASSERT_EQ(rules.size(), 2U);
  EXPECT_EQ(rules[0].selector->filter.index, 2);
  EXPECT_EQ(rules[1].selector->filter.index, 1);
  EXPECT_EQ(mask_.enabled(), (std::vector{true, false, false}));
}

TEST_F(Toggling, EnablingEveryNodeForgetsTheRulesAndTheForce) {
  set(0, false, /*forced=*/true);
  set(2, false);
  EXPECT_TRUE(mask_.forced());
  EXPECT_NE(mask_.starved(), std::nullopt);
  set(0, true);
  set(2, true);
  EXPECT_TRUE(mask_.all_enabled());
  EXPECT_FALSE(mask_.forced());
  EXPECT_TRUE(mask_.rules().empty());
}

}  // namespace
}  // namespace cudagraph_ext::detail
