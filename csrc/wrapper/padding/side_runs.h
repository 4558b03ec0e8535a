#pragma once

#include <optional>
#include <string>

#include "../observation.h"
#include "padding.h"

namespace cudagraph_ext::detail {

// Runs of a padded call that nobody notices: all that they change is put back. `seen` is of a call
// of the same family. They throw what the user's code throws.

/// Runs it once, so that libraries and the model can set themselves up for the padded sizes.
void warm_up(PaddedCall& call, const Observation& seen);

Verdict observe_on_the_side(PaddedCall& call, const Observation& seen);

/// The unpadded call throws, as its caller is about to see.
struct InvalidCall {};

/// Runs the call with and without its padding, both without dropout, and teaches `trims`. Returns
/// what padding changes, as in "its results", if it changes anything by more than rounding.
std::optional<std::string> compare_padded(PaddedCall& call, const Padding& padding,
                                          const Observation& seen, Trims& trims);

constexpr const char* kUntrimmable = "the shapes of its results, in a way that no trimming undoes";

}  // namespace cudagraph_ext::detail
