#include "traffic.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <map>

#include "../../ir/printable.h"

namespace cudagraph_ext::detail {
namespace {

constexpr int64_t kManySignatures = 32;
constexpr int kRecentCalls = 512;

void append(std::string& list, const char* separator, const std::string& item) {
  list += list.empty() ? item : separator + item;
}

}  // namespace

void Traffic::note_call(bool replayed) {
  replays_ += replayed ? 1 : 0;
  if (++calls_ < kRecentCalls) return;
  calls_ /= 2;
  replays_ /= 2;
}

bool Traffic::note_signature(at::TensorList inputs) {
  for (size_t input = 0; signatures_ == 0 && input < inputs.size(); ++input) {
    for (int64_t dim = 0; dim < inputs[input].dim(); ++dim) {
      dimensions_.push_back({input, dim, inputs[input].size(dim), inputs[input].size(dim)});
    }
  }
  for (Dimension& dimension : dimensions_) {
    const int64_t size = inputs[dimension.input].size(dimension.dim);
    dimension.lowest = std::min(dimension.lowest, size);
    dimension.highest = std::max(dimension.highest, size);
    dimension.history = c10::hash_combine(dimension.history, size);
  }
  return ++signatures_ == kManySignatures;
}

std::optional<Reason> Traffic::complaint(bool takes_pads) const {
  if (signatures_ < kManySignatures || 2 * replays_ >= calls_) return std::nullopt;
  std::map<std::pair<int64_t, uint64_t>, std::vector<const Dimension*>> varying;
  for (const Dimension& it : dimensions_) {
    if (it.lowest < it.highest) varying[{it.dim, it.history}].push_back(&it);
  }
  if (varying.empty()) {
    return because("is given too many different numbers or strides to keep a graph for each",
                   "Pass a number that changes as a GPU tensor, and tensors contiguous.");
  }
  std::string ranges;
  std::string pads;
  for (const auto& [key, dimensions] : varying) {
    std::string names;
    for (const Dimension* dimension : dimensions) {
      const auto argument = std::ranges::find(arguments, dimension->input, &Argument::input);
      takes_pads &= argument != arguments.end();
      append(names, ", ",
             argument == arguments.end() ? c10::str("tensor ", dimension->input)
             : argument->name.empty()    ? c10::str(argument->position.value_or(0))
                                         : '"' + printable(argument->name) + '"');
    }
    append(ranges, "; ",
           c10::str("dimension ", key.first, " of ", names, " runs from ", dimensions[0]->lowest,
                    " to ", dimensions[0]->highest));
    append(pads, ", ", c10::str("cg.Pad(", names, ", dim=", key.first, ")"));
  }
  return because("comes in more shapes than it repeats: " + ranges,
                 takes_pads
                     ? "If its last bits may change, wrap it with pad=[" + pads + "]."
                     : "Wrap a function that takes those tensors as arguments, with cg.Pad.");
}

}  // namespace cudagraph_ext::detail
