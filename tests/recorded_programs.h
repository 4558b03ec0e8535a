#pragma once

#include <gtest/gtest.h>

#include <fstream>
#include <sstream>
#include <string>

#include "../csrc/ir/text.h"

namespace cudagraph_ext::detail {

inline std::string read_file(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot open " + path);
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

/// A test of each of the benchmark's workloads, as a GPU captured it.
class RecordedProgram : public testing::TestWithParam<const char*> {
 protected:
  const std::string text_ = read_file(std::string(RECORDED_PROGRAMS "/") + GetParam() + ".txt");
  const Program program_ = parse(text_);
};

#define INSTANTIATE_FOR_WORKLOADS(suite)                                                    \
  INSTANTIATE_TEST_SUITE_P(Workloads, suite,                                                \
                           testing::Values("mlp", "resnet50", "inception", "bert", "llama", \
                                           "train_resnet18", "train_bert", "train_llama"),  \
                           [](const auto& info) { return std::string(info.param); })

}  // namespace cudagraph_ext::detail
