#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "../diagnostics.h"
#include "pad.h"
#include "padding.h"

namespace cudagraph_ext::detail {

/// Applies a wrapper's pads to its calls, and remembers where they must not be applied. Threads may
/// share it.
class Padder {
 public:
  Padder(const std::vector<Pad>& pads, Diagnostics& diagnostics)
      : pads_(pads), diagnostics_(diagnostics) {}

  /// For a call whose signature has all but its tensors. Nothing if it is not to be padded. Throws
  /// `std::invalid_argument` if a pad does not fit its arguments.
  [[nodiscard]] std::optional<Padding> plan(Call& call);

  /// Whether calls with this padded signature are to run unpadded after all.
  [[nodiscard]] bool is_excluded(const Signature& padded);
  void exclude(const Signature& padded);
  void exclude_shape_group(const Signature& padded);
  void clear();

 private:
  /// An argument of a pad, as one kind of call passes it.
  struct Target {
    const Pad::Argument* argument;
    size_t input;
  };
  using Targets = std::vector<std::vector<Target>>;  ///< For each pad.

  std::shared_ptr<const Targets> targets_of(Call& call);
  [[nodiscard]] Padding::Extension extend(const Call& call, const Pad& pad, const Target& target,
                                          size_t place) const;
  [[noreturn]] void refuse(const Pad::Argument& argument, const std::string& cause) const;

  const std::vector<Pad>& pads_;
  Diagnostics& diagnostics_;
  std::mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<const Targets>> targets_;  ///< By structure.
  std::unordered_set<uint64_t> excluded_;
};

}  // namespace cudagraph_ext::detail
