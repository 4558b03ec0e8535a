#include "passes.h"

#include <utility>

#include "prologues.h"
#include "rewiring.h"

namespace cudagraph_ext::detail {

/// The passes, in the order in which they run.
Program improve(Program program, const Choices& choices) {
  program = fuse(std::move(program), choices.fused);
  if (!choices.overlap) return program;
  program = split_prologues(std::move(program));
  if (choices.scramble) return scramble(std::move(program), choices.tuning);
  return assign_lanes(std::move(program), choices.tuning);
}

}  // namespace cudagraph_ext::detail
