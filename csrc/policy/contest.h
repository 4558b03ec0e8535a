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
    uint64_t repeats = 0;  ///< How many more of them took about that long.
  };

  /// The form of the next launch. They take turns until each has had its share.
  Form next() { return launches_ < 2 * kLaunches && launches_++ % 2 == 1 ? Form::Old : Form::New; }

  /// Other work on the GPU may have held up every launch so far, so a time loses early only if it
  /// repeats, and is near enough to be the form's own.
  static bool is_decided(Timing newer, Timing older) {
    const bool is_own = newer.repeats >= 2 && takes_at_most(kNear, newer, older);
    return newer.launches >= kLaunches && older.launches >= kLaunches &&
           (gains(newer, older) || is_own || newer.launches >= kMostLaunches);
  }

  /// The new form wins one that is ended before it is decided.
  static Form winner(Timing newer, Timing older) {
    return gains(newer, older) || !is_decided(newer, older) ? Form::New : Form::Old;
  }

 private:
  static bool takes_at_most(double share, Timing newer, Timing older) {
    return static_cast<double>(newer.shortest) <= share * static_cast<double>(older.shortest);
  }
  static bool gains(Timing newer, Timing older) {
    return takes_at_most(kWorthChanging, newer, older);
  }

  static constexpr uint64_t kLaunches = 6;
  static constexpr uint64_t kMostLaunches = 256;
  /// An overlapped form costs more to launch, so a new one must take at most this share of the
  /// time.
  static constexpr double kWorthChanging = 0.99;
  /// Other processes' time slices are alike, so a time that includes them repeats too.
  static constexpr double kNear = 1.25;

  uint64_t launches_ = 0;
};

}  // namespace cudagraph_ext::detail
