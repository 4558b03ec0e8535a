#pragma once

#include <cstdint>

namespace cudagraph_ext::detail {

/// Chooses between the plain and the overlapped form of a graph, by timing both in real launches.
class Contest {
 public:
  enum class Form : uint8_t { Overlapped, Plain };
  struct Timing {
    uint64_t launches = 0;  ///< Those that have finished.
    uint64_t shortest = 0;
  };

  /// The form of the next launch. They take turns until each has had its share.
  Form next() {
    return launches_ < 2 * kLaunches && launches_++ % 2 == 1 ? Form::Plain : Form::Overlapped;
  }

  static bool is_decided(Timing overlapped, Timing plain) {
    return overlapped.launches >= kLaunches && plain.launches >= kLaunches;
  }

  /// The overlapped form wins one that is ended before it is decided.
  static Form winner(Timing overlapped, Timing plain) {
    const bool gains = static_cast<double>(overlapped.shortest) <=
                       kWorthOverlapping * static_cast<double>(plain.shortest);
    return gains || !is_decided(overlapped, plain) ? Form::Overlapped : Form::Plain;
  }

 private:
  static constexpr uint64_t kLaunches = 6;
  /// The overlapped form costs more to launch, so it is kept only at this share of the plain time.
  static constexpr double kWorthOverlapping = 0.99;

  uint64_t launches_ = 0;
};

}  // namespace cudagraph_ext::detail
