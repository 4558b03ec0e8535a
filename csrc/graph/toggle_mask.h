#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "../passes/toggles.h"
#include "selector.h"

namespace cudagraph_ext::detail {

struct ToggleRule {
  std::shared_ptr<const Selector> selector;
  bool enabled = true;
  uint64_t serial = 0;  ///< Later rules win.
};

/// Which nodes of one capture are enabled, and the rules that made them so. A loop that toggles the
/// same selections again and again neither adds rules nor repeats the search for starved readers.
class ToggleMask {
 public:
  ToggleMask() = default;
  /// `program` must outlive this and its copies.
  ToggleMask(uint32_t node_count, const Program& program)
      : program_(&program), enabled_(node_count, true) {}

  [[nodiscard]] const std::vector<bool>& enabled() const { return enabled_; }
  [[nodiscard]] bool all_enabled() const { return disabled_count_ == 0; }
  /// Oldest first. There are none while every node is enabled.
  [[nodiscard]] std::vector<ToggleRule> rules() const;
  /// Whether the user has let a reader starve since every node was last enabled.
  [[nodiscard]] bool forced() const { return forced_; }

  /// The reader that this change would starve.
  [[nodiscard]] std::optional<StarvedReader> starved_by(std::span<const uint32_t> nodes,
                                                        bool enabled);
  /// A reader that is starved now.
  [[nodiscard]] std::optional<StarvedReader> starved() const;

  /// `nodes` are those that `selector` matches.
  void set(const std::shared_ptr<const Selector>& selector, std::span<const uint32_t> nodes,
           bool enabled, bool forced);

 private:
  const Program* program_ = nullptr;
  std::vector<bool> enabled_;
  size_t disabled_count_ = 0;
  uint64_t hash_ = 0;  ///< Of the set of disabled nodes; zero for none.
  bool forced_ = false;
  uint64_t next_serial_ = 0;
  std::unordered_map<std::string, ToggleRule> rules_;
  /// By the hashes before and after a change.
  std::unordered_map<uint64_t, std::optional<StarvedReader>> verdicts_;
};

}  // namespace cudagraph_ext::detail
