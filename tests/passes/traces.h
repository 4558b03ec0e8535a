#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "../../csrc/ir/program.h"
#include "../dice.h"

namespace cudagraph_ext::detail::traces {

inline Access reads(uintptr_t block) { return {block * 8, block * 8 + 8, Use::Read}; }
inline Access writes(uintptr_t block) { return {block * 8, block * 8 + 8, Use::Write}; }
inline Access allocates(uintptr_t block) { return {block * 8, block * 8 + 8, Use::Allocate}; }

/// A capture from one stream, built operator by operator.
struct Trace : Program {
  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(nodes.size()); }

  void add_node() {
    if (!nodes.empty()) edges.push_back({size() - 1, size()});
    nodes.emplace_back();
  }

  Instruction& add(std::vector<Access> accesses, uint32_t node_count = 1) {
    Instruction& op = instructions.emplace_back();
    op.accesses = std::move(accesses);
    op.first_node = size();
    for (uint32_t i = 0; i < node_count; ++i) add_node();
    op.end_node = size();
    return op;
  }

  /// An operator that is long enough to be worth a lane.
  Instruction& add_slow(std::vector<Access> accesses, double microseconds = 10) {
    Instruction& op = add(std::move(accesses));
    op.flops = 3e8 * microseconds;
    return op;
  }
};

inline bool conflict(const Instruction& a, const Instruction& b) {
  for (const Access& x : a.accesses) {
    for (const Access& y : b.accesses) {
      const bool shared = std::max(x.begin, y.begin) < std::min(x.end, y.end);
      if (shared && (x.use != Use::Read || y.use != Use::Read)) return true;
    }
  }
  return false;
}

constexpr uint32_t kRandomAddresses = 220;

/// Ranges that overlap in every way, operators of up to three nodes, and now and then a barrier.
inline Trace random_trace(Dice& dice) {
  Trace trace;
  const uint32_t addresses = 20 + dice.below(kRandomAddresses - 30);
  for (uint32_t count = 2 + dice.below(60); count > 0; --count) {
    if (dice.one_in(40)) trace.add_node();
    std::vector<Access> accesses(1 + dice.below(3));
    for (Access& access : accesses) {
      access.begin = dice.below(addresses);
      access.end = access.begin + dice.below(10);
      access.use = dice.one_in(2) ? Use::Read : static_cast<Use>(1 + dice.below(2));
    }
    Instruction& op = trace.add(accesses, dice.one_in(2) ? 1 : dice.below(4));
    op.understood = !dice.one_in(40);
    op.flops = dice.one_in(2) ? 0 : 1e8 * dice.below(50);
  }
  for (NodeFacts& node : trace.nodes) {
    node.understood = !dice.one_in(80);
    node.exclusive = dice.one_in(20);
  }
  return trace;
}

/// Which nodes come before which, by brute force.
class Order {
 public:
  Order(uint32_t count, const std::vector<Edge>& edges) : before_(count, std::vector<char>(count)) {
    for (const Edge& edge : edges) before_[edge.from][edge.to] = 1;
    for (uint32_t via = 0; via < count; ++via) {
      for (auto& row : before_) {
        if (row[via] == 0) continue;
        for (uint32_t to = 0; to < count; ++to) row[to] |= before_[via][to];
      }
    }
  }

  [[nodiscard]] bool before(uint32_t a, uint32_t b) const { return before_[a][b] != 0; }
  [[nodiscard]] bool overlap(uint32_t a, uint32_t b) const {
    return !before(a, b) && !before(b, a);
  }

  /// The most nodes that can run at once: by Dilworth's theorem, those left out of a matching.
  [[nodiscard]] size_t width() const {
    std::vector<int> follows(before_.size(), -1);
    size_t chains = before_.size();
    for (uint32_t node = 0; node < before_.size(); ++node) {
      std::vector<bool> tried(before_.size());
      if (match(node, follows, tried)) --chains;
    }
    return chains;
  }

 private:
  bool match(uint32_t node, std::vector<int>& follows, std::vector<bool>& tried) const {
    for (uint32_t next = 0; next < before_.size(); ++next) {
      if (!before(node, next) || tried[next]) continue;
      tried[next] = true;
      if (follows[next] < 0 || match(static_cast<uint32_t>(follows[next]), follows, tried)) {
        follows[next] = static_cast<int>(node);
        return true;
      }
    }
    return false;
  }

  std::vector<std::vector<char>> before_;
};

}  // namespace cudagraph_ext::detail::traces
