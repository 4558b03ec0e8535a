#include <gtest/gtest.h>

#include "../../csrc/ir/node_filter.h"

namespace cudagraph_ext::detail {
namespace {

using Indices = std::vector<int64_t>;

const std::vector<NodeLabels> kNodes{
    {0, "kernel", "aten::linear", "encoder.layer.3.output", "", "void gemm<float[4]>()"},
    {1, "kernel", "aten::relu", "encoder.layer.30", "step.update", "relu_kernel"},
    {2, "memcpy", "aten::copy_", "decoder", "step", ""},
    {3, "memset", "", "", "", ""},
};

Indices chosen(const NodeFilter& filter) {
  Indices indices;
  for (const NodeLabels& node : kNodes) {
    if (matches(filter, node)) indices.push_back(node.index);
  }
  return indices;
}

TEST(Glob, HasStarsMarksAndClasses) {
  for (const char* pattern :
       {"abc", "*", "a*", "*c", "a**c", "a?c", "a[a-c]c", "a[!x]c", "[]a]bc"}) {
    EXPECT_TRUE(glob_matches(pattern, "abc")) << pattern;
  }
  for (const char* pattern : {"", "ab", "abc?", "*b", "a[c-z]c", "a[!b]c", "a[bc", "a[", "ab[!"}) {
    EXPECT_FALSE(glob_matches(pattern, "abc")) << pattern;
  }
  EXPECT_TRUE(glob_matches("a[", "a["));
  EXPECT_TRUE(glob_matches("[a-]", "-"));
}

TEST(Glob, ManyStarsFinish) {
  std::string pattern;
  for (int i = 0; i < 50; ++i) pattern += "*a";
  EXPECT_FALSE(glob_matches(pattern + "b", std::string(5000, 'a')));
}

TEST(NodeFilter, FieldsCombineWithAnd) {
  EXPECT_EQ(chosen({}), (Indices{0, 1, 2, 3}));
  EXPECT_EQ(chosen({.kind = "kernel", .region = "step"}), Indices{1});
  EXPECT_EQ(chosen({.kind = "kernel", .index = 0}), Indices{0});
}

TEST(NodeFilter, ModulesAndRegionsIncludeDescendantsButNotLongerNames) {
  EXPECT_EQ(chosen({.module = "encoder.layer.3"}), Indices{0});
  EXPECT_EQ(chosen({.module = "*.layer.3*"}), (Indices{0, 1}));
  EXPECT_EQ(chosen({.module = ""}), (Indices{0, 1, 2, 3}));
  EXPECT_EQ(chosen({.module = "*"}), (Indices{0, 1, 2, 3}));
  EXPECT_EQ(chosen({.region = "step"}), (Indices{1, 2}));
}

TEST(NodeFilter, TakesWhatUsersWrite) {
  EXPECT_EQ(chosen({.kind = "Mem*"}), (Indices{2, 3}));
  EXPECT_EQ(chosen({.op = "linear"}), Indices{0});
  EXPECT_EQ(chosen({.op = "aten::linear"}), Indices{0});
  EXPECT_EQ(chosen({.kernel = kNodes[0].kernel}), Indices{0});
}

TEST(NodeFilter, AStarDoesNotMatchALabelThatIsMissing) {
  EXPECT_EQ(chosen({.kernel = "*"}), (Indices{0, 1}));
  EXPECT_EQ(chosen({.region = "*"}), (Indices{1, 2}));
}

TEST(NodeFilter, PrintsAsItIsWritten) {
  EXPECT_EQ(NodeFilter{}.str(), "all nodes");
  EXPECT_EQ((NodeFilter{.op = "relu", .module = "a.*", .index = 2}).str(),
            "op='relu', module='a.*', index=2");
}

TEST(NearMatches, PutTheLikelyMeaningFirst) {
  EXPECT_EQ(near_matches({.op = "Lineer"}, kNodes).at(0), "op='aten::linear'");
  EXPECT_EQ(near_matches({.kind = "kernel", .module = "decodr*"}, kNodes).at(0),
            "module='decoder'");
  EXPECT_EQ(near_matches({.region = "update"}, kNodes).at(0), "region='step.update'");
  EXPECT_EQ(near_matches({.index = 9}, kNodes).at(0), "index=3");
}

TEST(NearMatches, SayWhatGoesWithTheOtherFields) {
  EXPECT_EQ(near_matches({.op = "relu", .module = "decoder"}, kNodes),
            std::vector<std::string>{"op='aten::copy_'"});
}

}  // namespace
}  // namespace cudagraph_ext::detail
