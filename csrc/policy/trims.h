#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace cudagraph_ext::detail {

using Sizes = std::vector<int64_t>;

/// The sizes that may differ between a family's calls: first one for each pad, then the dimensions
/// of the inputs that no pad changes.
struct PaddedSizes {
  Sizes given;
  Sizes padded;
  size_t pads = 0;

  [[nodiscard]] int64_t gap(size_t variable) const { return padded[variable] - given[variable]; }
};

/// Learns how the results of a padded call are cut back. Each of their dimensions must be constant,
/// or follow one of the call's sizes at a fixed distance. It keeps all such explanations that fit
/// the calls so far, and asks for a comparison wherever they disagree or may be too narrow.
class Trims {
 public:
  /// Takes the shapes of the results of a call with these sizes. Returns false if nothing explains
  /// them any more.
  [[nodiscard]] bool learn(const Sizes& sizes, const std::vector<Sizes>& shapes);
  /// Notes that the values of such a call were close to those of its padded form.
  void compared(const PaddedSizes& call);

  /// Whether the comparisons so far answer for this call.
  [[nodiscard]] bool covers(const PaddedSizes& call) const;
  /// For a call that is covered: by how much a dimension of a padded result is too long.
  [[nodiscard]] int64_t excess(const PaddedSizes& call, size_t result, size_t dim) const;

 private:
  struct Explanation {
    std::optional<size_t> variable;
    int64_t offset = 0;
  };
  struct Dimension {
    std::vector<Explanation> explanations;
    int64_t size = 0;  ///< In the latest call.
  };
  /// What has been compared of one pad.
  struct Range {
    int64_t lowest = 0;
    int64_t highest = 0;
    double share = 0;  ///< The largest part of a size that was padding.
  };

  [[nodiscard]] bool may_differ_below(const PaddedSizes& call, size_t pad) const;

  std::optional<std::vector<std::vector<Dimension>>> results_;
  std::vector<Range> ranges_;
};

}  // namespace cudagraph_ext::detail
