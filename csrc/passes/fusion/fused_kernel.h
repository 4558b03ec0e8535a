#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "../../ir/access.h"

namespace cudagraph_ext::detail {

/// The number of a line in its section.
using Value = uint32_t;

/// One value that a thread computes. Types are torch's dtypes, and what `codegen/device_code.h`
/// has.
struct Line {
  std::string type;
  /// A C++ expression. `@1` is operand 1, and `$1` is that in the type which torch computes in.
  std::string formula;
  std::vector<Value> operands{};

  auto operator<=>(const Line&) const = default;
};

/// Adjacent elements that a thread writes at once.
struct Store {
  Value condition = 0;
  Value pointer = 0;
  Value offset = 0;
  std::vector<Value> values{};
};

/// What some of a kernel's blocks do. They compute all lines, and only then store.
struct Section {
  Value blocks = 0;  ///< How many they are. The variable `block` counts them.
  std::vector<Line> lines{};
  /// The lines in the order to run them, with all that can be before each wait for the block.
  std::vector<Value> order{};
  std::vector<Store> stores{};
};

/// Addresses, sizes and scalars are all parameters, so that other shapes have the same source.
struct Parameter {
  std::string type;
  uint64_t bits = 0;
  uint32_t buffer = 0;  ///< Of a pointer. Two buffers may happen to have one address.

  auto operator<=>(const Parameter&) const = default;
};

/// A kernel that does the work of several nodes, as plain data.
struct FusedKernel {
  std::string name;
  std::vector<Parameter> parameters{};  ///< Lines call them p0, p1, ...
  std::vector<Section> sections{};
  uint32_t blocks = 0;
  uint32_t threads = 0;
  uint32_t shared_bytes = 0;
  std::vector<Access> accesses{};
};

}  // namespace cudagraph_ext::detail
