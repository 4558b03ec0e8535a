#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "gate.h"

namespace cudagraph_ext::detail {

constexpr const char* kNestedCapture =
    "cannot begin a capture inside another one. End that capture first.";

/// The right to capture, which one holder in the process has at a time.
class CaptureTurn {
 public:
  /// Waits for it. Throws CaptureError if this thread is capturing already.
  static CaptureTurn take();
  static std::optional<CaptureTurn> try_take();
  static bool is_taken();
  static bool is_this_threads();
  CaptureTurn(CaptureTurn&& other) noexcept
      : held_(std::exchange(other.held_, false)), closed_(std::move(other.closed_)) {}
  CaptureTurn& operator=(CaptureTurn&&) = delete;
  ~CaptureTurn();

  /// Closes a gate for the rest of the turn, or until `open_gates`. It may block, and may fail.
  [[nodiscard]] bool try_close(Gate& gate);
  void open_gates() { closed_.clear(); }

 private:
  CaptureTurn() = default;
  bool held_ = true;
  std::vector<Gate::Closed> closed_;
};

}  // namespace cudagraph_ext::detail
