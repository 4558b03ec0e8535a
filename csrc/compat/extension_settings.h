#pragma once

#include <thread>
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

  /// Those that all threads share.
  [[nodiscard]] bool hold() const { return shared_.holds() && environment_.holds(); }
  [[nodiscard]] bool hold_on_this_thread() const;
  /// Whether all is as it was, as far as this thread can see.
  [[nodiscard]] bool are_unchanged() const {
    return hold() && (thread_ != std::this_thread::get_id() || hold_on_this_thread());
  }

 private:
  struct Local {
    ThreadLocalBlock block;
    uintptr_t begin = 0;  ///< On the thread that was watched, which may have ended.
    WatchedMemory memory{};
  };

  WatchedMemory shared_;
  WatchedMemory environment_;
  std::vector<Local> locals_;
  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace cudagraph_ext::detail
