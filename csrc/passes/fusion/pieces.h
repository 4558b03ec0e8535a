#pragma once

#include <optional>
#include <vector>

#include "primitive.h"

namespace cudagraph_ext::detail {

/// What fusion knows of one instruction of an opened program.
struct Piece {
  uint32_t origin = 0;  ///< The captured instruction, by which buffers' lives are still counted.
  std::optional<Primitive> primitive{};
};

/// A program in which each primitive is an instruction of its own, as the bias of a convolution.
/// Its instructions all have nodes, and no operands.
struct Opened {
  Program program;
  std::vector<Piece> pieces{};

  /// The later instructions that may need what a primitive writes to `view`. Nothing if it
  /// outlives the launch, or has too long a life to look.
  [[nodiscard]] std::optional<std::vector<uint32_t>> users(uint32_t writer, const View& view) const;
};

/// Takes a surveyed program.
Opened open_primitives(Program program);

}  // namespace cudagraph_ext::detail
