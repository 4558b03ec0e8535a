#include "trims.h"

#include <algorithm>

namespace cudagraph_ext::detail {
namespace {

/// An error may grow with the padding, so a comparison answers for up to this multiple of its own.
constexpr double kShareMultiple = 2;
/// Over fewer sizes than this, half a size may seem to follow the whole.
constexpr int64_t kLeastSpread = 3;

int64_t gap_of(const PaddedSizes& call, std::optional<size_t> variable) {
  return variable ? call.gap(*variable) : 0;
}

double share_of(const PaddedSizes& call, size_t pad) {
  return static_cast<double>(call.gap(pad)) / static_cast<double>(call.padded[pad]);
}

}  // namespace

bool Trims::learn(const Sizes& sizes, const std::vector<Sizes>& shapes) {
  if (!results_) {
    results_.emplace();
    for (const Sizes& shape : shapes) {
      std::vector<Dimension>& dimensions = results_->emplace_back();
      for (const int64_t size : shape) {
        auto& explanations = dimensions.emplace_back(Dimension{{{{}, size}}}).explanations;
        for (size_t i = 0; i < sizes.size(); ++i) explanations.push_back({i, size - sizes[i]});
      }
    }
  }
  const auto rank = [](const auto& result) { return result.size(); };
  if (!std::ranges::equal(*results_, shapes, {}, rank, rank)) return false;
  for (size_t result = 0; result < shapes.size(); ++result) {
    for (size_t dim = 0; dim < shapes[result].size(); ++dim) {
      Dimension& dimension = (*results_)[result][dim];
      dimension.size = shapes[result][dim];
      std::erase_if(dimension.explanations, [&](const Explanation& it) {
        return (it.variable ? sizes[*it.variable] : 0) + it.offset != dimension.size;
      });
      if (dimension.explanations.empty()) return false;
    }
  }
  return true;
}

void Trims::compared(const PaddedSizes& call) {
  ranges_.resize(call.pads);
  for (size_t pad = 0; pad < call.pads; ++pad) {
    Range& range = ranges_[pad];
    range.lowest = range.highest == 0 ? call.given[pad] : std::min(range.lowest, call.given[pad]);
    range.highest = std::max(range.highest, call.padded[pad]);
    range.share = std::max(range.share, share_of(call, pad));
  }
}

/// A strided size stands still over a short range, and `min(size, k)` does above k.
bool Trims::may_differ_below(const PaddedSizes& call, size_t pad) const {
  const int64_t lowest = ranges_[pad].lowest;
  const int64_t highest = ranges_[pad].highest;
  const auto doubtful = [&](const Dimension& dimension) {
    const Explanation& first = dimension.explanations[0];
    if (first.variable == pad) {
      return first.offset != 0 &&
             (highest - lowest < kLeastSpread || call.given[pad] + first.offset < 1);
    }
    const int64_t size = dimension.size;
    return size > 1 &&
           (highest * (size - 1) < lowest * size || (call.given[pad] < size && size <= lowest));
  };
  return std::ranges::any_of(
      *results_, [&](const auto& dimensions) { return std::ranges::any_of(dimensions, doubtful); });
}

bool Trims::covers(const PaddedSizes& call) const {
  if (call.given == call.padded) return true;
  if (ranges_.size() != call.pads || !results_) return false;
  for (size_t pad = 0; pad < call.pads; ++pad) {
    if (call.gap(pad) == 0) continue;
    if (share_of(call, pad) > kShareMultiple * ranges_[pad].share) return false;
    if (call.given[pad] < ranges_[pad].lowest && may_differ_below(call, pad)) return false;
  }
  const auto is_certain = [&](const Dimension& dimension) {
    const int64_t gap = gap_of(call, dimension.explanations[0].variable);
    return std::ranges::all_of(dimension.explanations,
                               [&](auto& it) { return gap_of(call, it.variable) == gap; });
  };
  return std::ranges::all_of(*results_, [&](const auto& dimensions) {
    return std::ranges::all_of(dimensions, is_certain);
  });
}

int64_t Trims::excess(const PaddedSizes& call, size_t result, size_t dim) const {
  return gap_of(call, results_.value().at(result).at(dim).explanations[0].variable);
}

}  // namespace cudagraph_ext::detail
