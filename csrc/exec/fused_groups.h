#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "../codegen/compiled_kernel.h"
#include "lowering.h"
#include "survey.h"

namespace cudagraph_ext::detail {

/// A recording's groups and their kernels. Each is in use until it is put back for good.
class FusedGroups {
 public:
  /// Finds them, which takes a while, and has their kernels compiled.
  FusedGroups(const CapturedGraph& captured, bool overlaps);

  [[nodiscard]] size_t size() const { return in_use_.size(); }
  [[nodiscard]] size_t used() const { return std::ranges::count(in_use_, true); }
  /// For `explain`: why one was put back, unless that was for the user's edit.
  [[nodiscard]] const std::string& note() const { return note_; }

  /// Whether the compiler is through with all. Those that it has failed on are put back.
  bool are_compiled(bool wait);
  /// Puts back those whose checksum is not zero.
  void judge(std::span<const uint64_t> checksums, const CapturedGraph& captured);

  /// These put back what one kernel cannot follow, and return whether there was any.
  bool yield_to(const std::vector<bool>& enabled);
  bool yield_to(std::span<const NodeAttribute> attributes, const CapturedGraph& captured);
  /// Whether setting these nodes keeps every group wholly enabled or wholly disabled.
  [[nodiscard]] bool are_whole(std::span<const uint32_t> nodes) const;
  [[nodiscard]] bool are_enabled(const std::vector<bool>& enabled) const;
  /// For those that a check cannot cover.
  void put_back_disabled(const std::vector<bool>& enabled);

  /// `plan` with the groups in use as one kernel each. With `checksums`, a word for each group, it
  /// runs the captured nodes instead, and checks each kernel against them.
  [[nodiscard]] LaunchPlan apply_to(LaunchPlan plan,
                                    std::shared_ptr<uint64_t> checksums = {}) const;

 private:
  struct Found {
    Survey survey;  ///< Without its program.
    Grouping grouping;
    std::vector<CompiledKernel*> kernels;
    std::vector<uint32_t> group_of;  ///< By captured node.
  };

  template <class Predicate>
  bool put_back_if(Predicate predicate);

  std::shared_ptr<const Found> found_;
  bool overlaps_;
  std::vector<bool> in_use_;
  size_t compiled_ = 0;
  std::string note_;
};

}  // namespace cudagraph_ext::detail
