#pragma once

#include <cstdint>
#include <iterator>
#include <map>

#include "access.h"

namespace cudagraph_ext::detail {

/// A value for some device addresses, kept as disjoint ranges.
template <class Value>
class RangeMap {
 public:
  void erase(const Access& range) {
    if (range.begin >= range.end || pieces_.empty()) return;
    const auto first = split(range.begin);
    pieces_.erase(first, split(range.end));
  }

  void assign(const Access& range, const Value& value) {
    if (range.begin >= range.end) return;
    erase(range);
    pieces_.emplace(range.begin, Piece{range.end, value});
  }

  /// Null if the address has no value.
  [[nodiscard]] const Value* find(uintptr_t address) const {
    auto after = pieces_.upper_bound(address);
    if (after == pieces_.begin() || (--after)->second.end <= address) return nullptr;
    return &after->second.value;
  }

  /// Calls `visitor` with each value inside `range`. A change to it stays inside `range`.
  void visit(const Access& range, const auto& visitor) {
    if (range.begin >= range.end || pieces_.empty()) return;
    split(range.end);
    for (auto it = split(range.begin); it != pieces_.end() && it->first < range.end; ++it) {
      visitor(it->second.value);
    }
  }

 private:
  struct Piece {
    uintptr_t end;
    Value value;
  };

  /// Cuts the piece that spans `address`, and returns the first piece at or after it.
  auto split(uintptr_t address) {
    const auto next = pieces_.lower_bound(address);
    if (next == pieces_.begin()) return next;
    Piece& previous = std::prev(next)->second;
    if (previous.end <= address) return next;
    const auto rest = pieces_.emplace_hint(next, address, previous);
    previous.end = address;
    return rest;
  }

  std::map<uintptr_t, Piece> pieces_;
};

}  // namespace cudagraph_ext::detail
