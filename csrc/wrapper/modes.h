#pragma once

#include <array>
#include <cstdint>

#include "signature.h"

namespace cudagraph_ext::detail {

/// This thread's modes and torch's flags: all that chooses kernels and is no argument.
class Modes {
 public:
  static Modes current();
  /// Sets those that differ now. That leaves out inference mode, anomaly mode and whether
  /// autocast's casts outlive the call.
  void apply() const;
  void add_to(Signature& signature) const;
  bool operator==(const Modes&) const = default;

  static constexpr size_t kMostFlags = 40;

 private:
  std::array<int16_t, kMostFlags> flags_{};
  std::array<size_t, 2> workspace_bytes_{};
  uint64_t excluded_keys_ = 0;
};

}  // namespace cudagraph_ext::detail
