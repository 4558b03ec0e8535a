#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <utility>

namespace cudagraph_ext::detail {

/// Measures the host's time in a scope, less that in the stopwatches inside it.
class Stopwatch {
 public:
  Stopwatch() = default;
  ~Stopwatch() { inner_ = outer_ + elapsed(); }
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

  [[nodiscard]] int64_t own_nanoseconds() const { return elapsed() - inner_; }

 private:
  [[nodiscard]] int64_t elapsed() const {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now() - began_).count();
  }

  static inline thread_local int64_t inner_ = 0;
  int64_t outer_ = std::exchange(inner_, 0);
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
};

inline double seconds(int64_t nanoseconds) { return static_cast<double>(nanoseconds) / 1e9; }

/// The nanoseconds of a wrapper's calls. A replay takes the host's time or the GPU's, whichever is
/// longer. All else is eager: warm-up, captures, call steps and the code between segments.
struct TimeAccount {
  std::atomic<int64_t> in_graphs = 0;
  std::atomic<int64_t> eager = 0;
};

}  // namespace cudagraph_ext::detail
