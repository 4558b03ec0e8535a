#pragma once

#include "../ir/program.h"
#include "tuning.h"

namespace cudagraph_ext::detail {

struct Choices {
  /// For tests: one chain in the most reordered order, in which a missing dependency always shows.
  bool scramble = false;
  Tuning tuning{};
};

/// Runs the passes on a surveyed program. The nodes keep their numbers.
Program improve(Program program, const Choices& choices = {});

}  // namespace cudagraph_ext::detail
