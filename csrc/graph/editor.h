#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <memory>
#include <mutex>

#include "../capture/disposal.h"
#include "../exec/launcher.h"
#include "rules.h"

namespace cudagraph_ext::detail {

/// The user's edits of one graph: toggles, attributes and the wish for overlap and fusion. It
/// checks them, passes them on to the launcher, and carries them over to the next capture. Threads
/// may share it.
class Editor {
 public:
  explicit Editor(std::shared_ptr<Launcher> launcher) : launcher_(std::move(launcher)) {}

  [[nodiscard]] Launcher& launcher() const { return *launcher_; }

  /// Takes a capture by hand, or keeps the last one if an edit does not fit the new one.
  void load(std::shared_ptr<const Catalog> catalog);
  /// These two fill a new graph. `plan` is without attributes.
  void load_for_wrapper(std::shared_ptr<const CapturedGraph> captured, LaunchPlan plan,
                        std::vector<AttributeRule> attributes);
  void copy_from(Editor& original);
  /// Drops the capture and the edits.
  void reset();

  /// Calls `read` with the catalog, which stays the launcher's meanwhile. It throws GraphError if
  /// there is no capture, as all below do.
  template <class Read>
  auto read(Read read) {
    return locked(Launcher::Errors::Uncounted, [&] { return read(*catalog_); });
  }
  [[nodiscard]] std::shared_ptr<const Catalog> catalog();
  /// The pool of the latest capture, unless there is none or a clone uses it too.
  [[nodiscard]] std::shared_ptr<Pool> unshared_pool();

  void set_enabled(const std::shared_ptr<const Selector>& selector, bool enabled, bool force);
  /// Returns the number of nodes that took it.
  size_t set_attribute(const AttributeRule& rule);
  bool optimize(bool fuse);

  // How a wrapper's rules reach this graph. A selection may be empty for all but the first.
  [[nodiscard]] std::shared_ptr<const Selector> portable(std::shared_ptr<const Selector> selector);
  /// Returns the number of nodes, and changes nothing.
  size_t check_toggle(const Selector& selector, bool enabled, bool force);
  void apply_toggle(const std::shared_ptr<const Selector>& selector, bool enabled);
  /// Throws GraphError if a reader is starved.
  void require_fed();
  /// Takes these attributes, if they are not those that it was loaded with.
  void catch_up(const std::vector<AttributeRule>& attributes);

 private:
  /// Runs `work` on a captured graph, under the lock and on its device.
  template <class Work>
  auto locked(Launcher::Errors errors, Work work) {
    try {
      const DisposalPause pause;
      const std::lock_guard lock(mutex_);
      launcher_->require_loaded();
      const c10::cuda::CUDAGuard guard(launcher_->device());
      return work();
    } catch (...) {
      launcher_->rethrow(errors);
    }
  }

  std::optional<StarvedReader> require_allowed(std::span<const uint32_t> nodes, bool enabled,
                                               bool force);

  std::mutex mutex_;  ///< Taken before the launcher's.
  std::shared_ptr<const Catalog> catalog_;
  ToggleMask toggles_;
  std::vector<AttributeRule> attributes_;  ///< Later ones win.
  bool overlap_wanted_ = false;
  bool fusion_wanted_ = false;
  const std::shared_ptr<Launcher> launcher_;  ///< Goes first, and waits for the launches in flight.
};

}  // namespace cudagraph_ext::detail
