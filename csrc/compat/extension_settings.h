#pragma once

#include <vector>

#include "extensions.h"
#include "watched_memory.h"

namespace cudagraph_ext::detail {

/// A guard on what extensions may have read beside their arguments: their variables, and the
/// environment.
class ExtensionSettings {
 public:
  ExtensionSettings() = default;
  /// As they are now, on this thread.
  explicit ExtensionSettings(const ExtensionVariables& variables);

  /// Leaves out the variables that have changed since. Call it on the same thread.
  void forget_changed();

  /// Those that all threads share.
  [[nodiscard]] bool hold() const { return shared_.holds() && environment_.holds(); }
  [[nodiscard]] bool hold_on_this_thread() const;

 private:
  struct Local {
    ThreadLocalBlock block;
    uintptr_t begin = 0;  ///< On the thread that was watched, which may have ended.
    WatchedMemory memory{};
  };

  WatchedMemory shared_;
  WatchedMemory environment_;
  std::vector<Local> locals_;
};

}  // namespace cudagraph_ext::detail
