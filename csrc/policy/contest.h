#pragma once

#include <cstdint>

namespace cudagraph_ext::detail {

/// Chooses between a graph's form and a new one, by timing both in real launches.
class Contest {
 public:
  enum class Form : uint8_t { New, Old };
  struct Timing {
    uint64_t launches = 0;  ///< Those that have finished.
    uint64_t shortest = 0;
  };

  /// The form of the next launch. They take turns until each has had its share.
  Form next() { return launches_ < 2 * kLaunches && launches_++ % 2 == 1 ? Form::Old : Form::New; }

  static bool is_decided(Timing newer, Timing older) {
    return newer.launches >= kLaunches && older.launches >= kLaunches;
  }

  /// The new form wins one that is ended before it is decided.
  static Form winner(Timing newer, Timing older) {
    const bool gains =
        static_cast<double>(newer.shortest) <= kWorthChanging * static_cast<double>(older.shortest);
    return gains || !is_decided(newer, older) ? Form::New : Form::Old;
  }

 private:
  static constexpr uint64_t kLaunches = 6;
  /// An overlapped form costs more to launch, so a new one must take at most this share of the
  /// time.
  static constexpr double kWorthChanging = 0.99;

  uint64_t launches_ = 0;
};

}  // namespace cudagraph_ext::detail
