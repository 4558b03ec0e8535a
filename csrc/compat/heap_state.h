#pragma once

#include <optional>
#include <string>
#include <vector>

#include "extensions.h"

// A block on the heap has no owner or extent that a guard could find, and its padding holds stale
// pointers to anything. So it is not followed: whatever leads an extension there is an objection.

namespace cudagraph_ext::detail {

/// The memory that the process has at one moment.
class HostMemory {
 public:
  HostMemory();

  [[nodiscard]] bool is_readable(uintptr_t at) const;
  /// Whether the host can read there, and it is no library's: the heap, a stack or a mapping.
  [[nodiscard]] bool is_heap(uintptr_t at) const;
  [[nodiscard]] const LoadedLibrary* library_at(uintptr_t at) const;

 private:
  [[nodiscard]] bool starts_block(uintptr_t at) const;

  std::vector<Extent> readable_;  ///< In order.
  std::vector<LoadedLibrary> libraries_ = LoadedLibrary::all();
};

/// Where an extension points to memory that no guard covers.
struct HeapState {
  enum class Kind : uint8_t {
    Variable,
    Closure,
    Function,  ///< A variable has the address of one of the runtime's, so no stub sees its calls.
    Unnamed,   ///< Without symbols, its own variables cannot be told from torch's and CUDA's.
  };

  Kind kind = Kind::Variable;
  std::string variable{};  ///< Mangled.
  std::string file{};
};

/// The first, as of now and on this thread.
std::optional<HeapState> find_heap_state(const Extensions& extensions, const HostMemory& memory);

}  // namespace cudagraph_ext::detail
