#pragma once

#include "../ir/program.h"
#include "fusion/fusion.h"
#include "tuning.h"

namespace cudagraph_ext::detail {

struct Choices {
  /// For tests: one chain in the most reordered order, in which a missing dependency always shows.
  bool scramble = false;
  Tuning tuning{};
  std::vector<const Group*> fused{};  ///< Some of those that `find_groups` gave with the program.
  bool overlap = true;
};

/// Runs the passes on a surveyed program. The nodes keep their numbers, unless some are fused.
Program improve(Program program, const Choices& choices = {});

}  // namespace cudagraph_ext::detail
