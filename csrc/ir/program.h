#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "instruction.h"
#include "node_facts.h"

namespace cudagraph_ext::detail {

/// One allocation. Buffers that never exist at the same time may have the same addresses.
struct Buffer {
  enum class Origin : uint8_t {
    Allocated,  ///< By the call, on the GPU.
    Outside,    ///< GPU memory that was there before: a weight, or another graph's activation.
    Host,
  };

  Origin origin = Origin::Allocated;
  uintptr_t address = 0;
  uint64_t bytes = 0;
  /// An allocated one exists during the instructions [birth, death). The others always do.
  uint32_t birth = 0;
  uint32_t death = 0;
  /// Something outlives the launch with it: a result, a saved activation, its outside owner.
  bool live_out = false;

  bool operator==(const Buffer&) const = default;
};

/// A place where a replay returns to the host: the nodes before `node` are launched, and the rest
/// are not yet.
struct Stop {
  enum class Kind : uint8_t {
    Check,  ///< It waits for the values that the nodes so far have read.
    Call,   ///< It calls a function.
  };

  Kind kind = Kind::Check;
  uint32_t node = 0;

  bool operator==(const Stop&) const = default;
};

/// A captured call as plain data. `text.h` prints and reads it.
struct Program {
  std::vector<Buffer> buffers{};
  /// The outermost operators in the order in which they ran. Every node is in one of them. Those
  /// without a name hold what no operator launched, and may read any buffer that exists then.
  std::vector<Instruction> instructions{};
  std::vector<Access> results{};  ///< What a wrapper reads after the last node.
  std::vector<Stop> stops{};      ///< In order. No check follows a call.
  /// Asking CUDA about these takes time, so a recording has none: `survey` adds them.
  std::vector<NodeFacts> nodes{};
  std::vector<Edge> edges{};

  bool operator==(const Program&) const = default;

  [[nodiscard]] std::span<const NodeFacts> nodes_of(const Instruction& instruction) const {
    return std::span(nodes).subspan(instruction.first_node, instruction.node_count());
  }
};

/// The accesses that follow from an instruction's operands and its inner ones', in `tidy`'s order.
std::vector<Access> implied_accesses(const Instruction& instruction,
                                     std::span<const Buffer> buffers);

/// To the addresses from the view's first element to its last.
Access access_to(const View& view, std::span<const Buffer> buffers, Use use);

/// Whether it copies a storage in order to grow it, which reads beyond the view that it was given.
bool moves_storage(const Instruction& instruction);

}  // namespace cudagraph_ext::detail
