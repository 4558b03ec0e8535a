#pragma once

#include <cstdint>
#include <random>

namespace cudagraph_ext::detail {

/// Gives the same numbers with every standard library, which the distributions do not.
class Dice {
 public:
  explicit Dice(uint32_t seed) : engine_(seed) {}
  uint32_t below(uint32_t bound) { return static_cast<uint32_t>(engine_() % bound); }
  bool one_in(uint32_t n) { return below(n) == 0; }

 private:
  std::mt19937 engine_;
};

}  // namespace cudagraph_ext::detail
