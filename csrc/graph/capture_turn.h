#pragma once

#include <optional>
#include <utility>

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
  CaptureTurn(CaptureTurn&& other) noexcept : held_(std::exchange(other.held_, false)) {}
  CaptureTurn& operator=(CaptureTurn&&) = delete;
  ~CaptureTurn();

 private:
  CaptureTurn() = default;
  bool held_ = true;
};

}  // namespace cudagraph_ext::detail
