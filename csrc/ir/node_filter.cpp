#include "node_filter.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <numeric>
#include <set>
#include <utility>

namespace cudagraph_ext {
namespace {

using detail::glob_matches;
using detail::kTextFilters;
using detail::NodeLabels;

constexpr size_t kNowhere = std::string_view::npos;
constexpr size_t kMostSuggestions = 5;
constexpr size_t kLongestSuggestion = 120;  // A demangled name can run to pages.

std::string lowered(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

/// Where the pattern goes on if its element at `at` takes `c`, and otherwise kNowhere.
size_t take(std::string_view pattern, size_t at, char c) {
  if (pattern[at] == '?') return at + 1;
  if (pattern[at] == '[') {
    const bool negated = pattern.substr(at + 1).starts_with('!');
    const size_t first = at + (negated ? 2 : 1);
    if (const size_t close = pattern.find(']', first + 1); close != kNowhere) {
      bool found = false;
      for (size_t i = first; i < close; ++i) {
        const char low = pattern[i];
        if (i + 2 < close && pattern[i + 1] == '-') i += 2;
        found = found || (low <= c && c <= pattern[i]);
      }
      return found != negated ? close + 1 : kNowhere;
    }
  }
  return pattern[at] == c ? at + 1 : kNowhere;
}

bool text_matches(std::string_view pattern, std::string_view label) {
  return pattern == label || (!label.empty() && glob_matches(pattern, label));
}

bool kind_matches(std::string_view pattern, std::string_view label) {
  return text_matches(lowered(pattern), label);
}

bool op_matches(std::string_view pattern, std::string_view label) {
  constexpr std::string_view kAten = "aten::";
  return text_matches(pattern, label) ||
         (label.starts_with(kAten) && text_matches(pattern, label.substr(kAten.size())));
}

bool path_matches(std::string_view pattern, std::string_view label) {
  if (pattern.empty() || text_matches(pattern, label)) return true;
  for (size_t dot = label.find('.'); dot != kNowhere; dot = label.find('.', dot + 1)) {
    if (text_matches(pattern, label.substr(0, dot))) return true;
  }
  return false;
}

/// The root is a module like any other, whereas a node outside every region has no region.
bool module_matches(std::string_view pattern, std::string_view label) {
  return pattern == "*" || path_matches(pattern, label);
}

struct Field {
  std::optional<std::string> NodeFilter::*pattern;
  std::string NodeLabels::*label;
  bool (*test)(std::string_view pattern, std::string_view label);

  [[nodiscard]] bool accepts(const NodeFilter& filter, const NodeLabels& labels) const {
    const auto& wanted = filter.*pattern;
    return !wanted || test(*wanted, labels.*label);
  }
  [[nodiscard]] std::string spell(std::string_view text) const {
    const auto is_named = [&](const auto& it) { return it.second == pattern; };
    return std::string(std::ranges::find_if(kTextFilters, is_named)->first) + "='" +
           std::string(text) + "'";
  }
};

constexpr std::array kFields{
    Field{&NodeFilter::kind, &NodeLabels::kind, kind_matches},
    Field{&NodeFilter::op, &NodeLabels::op, op_matches},
    Field{&NodeFilter::module, &NodeLabels::module, module_matches},
    Field{&NodeFilter::region, &NodeLabels::region, path_matches},
    Field{&NodeFilter::kernel, &NodeLabels::kernel, text_matches},
};

/// The fewest edits that make `word` a part of `text`.
size_t edits_to_occur(std::string_view word, std::string_view text) {
  std::vector<size_t> edits(word.size() + 1);
  std::iota(edits.begin(), edits.end(), size_t{0});
  size_t fewest = word.size();
  for (const char c : text) {
    size_t diagonal = 0;
    for (size_t i = 1; i <= word.size(); ++i) {
      const size_t replaced = diagonal + (word[i - 1] == c ? 0 : 1);
      diagonal = std::exchange(edits[i], std::min({replaced, edits[i] + 1, edits[i - 1] + 1}));
    }
    fewest = std::min(fewest, edits.back());
  }
  return fewest;
}

/// The labels in `field` that are most like its pattern, among the nodes that `others` chooses.
std::vector<std::string> closest(const Field& field, std::string_view pattern,
                                 const NodeFilter& others, std::span<const NodeLabels> nodes) {
  std::set<std::string_view> labels;
  for (const NodeLabels& node : nodes) {
    if (!(node.*field.label).empty() && detail::matches(others, node)) {
      labels.insert(node.*field.label);
    }
  }
  std::string word = lowered(pattern);
  std::erase(word, '*');
  std::vector<std::pair<std::pair<size_t, size_t>, std::string_view>> ranked;
  ranked.reserve(labels.size());
  for (const std::string_view label : labels) {
    ranked.emplace_back(std::pair(edits_to_occur(word, lowered(label)), label.size()), label);
  }
  std::ranges::sort(ranked);
  ranked.resize(std::min(ranked.size(), kMostSuggestions));

  std::vector<std::string> result;
  for (const auto& [rank, label] : ranked) {
    std::string shown(label.substr(0, kLongestSuggestion));
    if (shown.size() < label.size()) shown += '*';
    result.push_back(field.spell(shown));
  }
  return result;
}

}  // namespace

std::string NodeFilter::str() const {
  std::string text;
  const auto add = [&](const std::string& part) { text += (text.empty() ? "" : ", ") + part; };
  for (const Field& field : kFields) {
    if (const auto& pattern = this->*field.pattern) add(field.spell(*pattern));
  }
  if (index) add("index=" + std::to_string(*index));
  return text.empty() ? "all nodes" : text;
}

namespace detail {

bool glob_matches(std::string_view pattern, std::string_view text) {
  // Only the latest star is ever retried: whatever an earlier one could take, it can take too.
  size_t after_star = kNowhere;
  size_t star_end = 0;
  size_t at = 0;
  for (size_t i = 0; i < text.size();) {
    if (at < pattern.size() && pattern[at] == '*') {
      after_star = ++at;
      star_end = i;
    } else if (const size_t next = at < pattern.size() ? take(pattern, at, text[i]) : kNowhere;
               next != kNowhere) {
      at = next;
      ++i;
    } else if (after_star != kNowhere) {
      at = after_star;
      i = ++star_end;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', at) == kNowhere;
}

bool matches(const NodeFilter& filter, const NodeLabels& labels) {
  return filter.index.value_or(labels.index) == labels.index &&
         std::ranges::all_of(kFields, [&](const Field& f) { return f.accepts(filter, labels); });
}

std::vector<std::string> near_matches(const NodeFilter& filter, std::span<const NodeLabels> nodes) {
  if (nodes.empty()) return {};
  if (filter.index && (*filter.index < 0 || *filter.index > nodes.back().index)) {
    return {"index=" + std::to_string(*filter.index < 0 ? 0 : nodes.back().index)};
  }
  for (const Field& field : kFields) {
    const auto& pattern = filter.*field.pattern;
    const auto accepted = [&](const NodeLabels& node) { return field.accepts(filter, node); };
    if (pattern && std::ranges::none_of(nodes, accepted)) {
      return closest(field, *pattern, {}, nodes);
    }
  }
  for (const Field& field : kFields) {
    const auto& pattern = filter.*field.pattern;
    if (!pattern) continue;
    NodeFilter others = filter;
    (others.*field.pattern).reset();
    if (auto found = closest(field, *pattern, others, nodes); !found.empty()) return found;
  }
  return {};
}

}  // namespace detail
}  // namespace cudagraph_ext
