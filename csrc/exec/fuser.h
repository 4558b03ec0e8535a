#pragma once

#include <c10/util/SmallVector.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "../driver/task.h"
#include "executable.h"
#include "fused_groups.h"

namespace cudagraph_ext::detail {

class Fuser;

/// What must go, but not under a lock.
struct Retired : c10::SmallVector<Executable::Pointer, 2> {
  std::unique_ptr<Fuser> fuser;
};

/// Brings a graph to its fused form. Other threads find the groups, compile them and instantiate
/// two forms: one that checks each group during a real launch, and the one to keep if all agree.
/// Its launcher's lock guards it. Destroying it may block, so do that outside any lock.
class Fuser {
 public:
  /// What the launcher runs meanwhile.
  struct Present {
    const LaunchPlan& plan;
    const std::vector<bool>& enabled;
  };

  enum class State : uint8_t {
    Working,
    NeedsLaunch,  ///< Of `check_form`.
    Finished,     ///< With `fused` null if nothing came of it.
  };

  /// The clocks are for the two forms.
  Fuser(std::shared_ptr<const CapturedGraph> captured, bool overlaps,
        std::shared_ptr<const Clock> check_clock, std::shared_ptr<const Clock> fused_clock);

  /// Goes as far as it can, with or without waiting for the other threads and the GPU.
  State advance(Present present, bool wait, Retired& retired);

  /// For each step of the launch that it needs.
  Executable& check_form(const std::vector<bool>& enabled);
  [[nodiscard]] bool is_checking_with(const Clock* clock) const {
    return !task_ && check_ && check_clock_.get() == clock;
  }
  /// That launch's last step is under way.
  void note_launch() { launched_ = true; }

  // Its outcome.
  std::optional<FusedGroups> groups;
  LaunchPlan plan;
  Executable::Pointer fused;
  [[nodiscard]] std::string note() const;

 private:
  State try_advance(Present present, bool wait, Retired& retired);
  void start(std::function<void()> work);
  void instantiate(LaunchPlan present);
  void judge();

  std::shared_ptr<const CapturedGraph> captured_;
  std::shared_ptr<const Clock> check_clock_;
  std::shared_ptr<const Clock> fused_clock_;
  std::shared_ptr<uint64_t> checksums_;
  Executable::Pointer check_;
  bool launched_ = false;
  bool judged_ = false;
  int put_off_ = 0;
  std::string failure_;
  std::optional<Task> task_;  ///< It uses the rest, so it goes first.
};

}  // namespace cudagraph_ext::detail
