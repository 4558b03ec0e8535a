#pragma once

#include <memory>

namespace cudagraph_ext::detail {

class Pool;

/// Destroys `resources` once the last launch in `pool` has finished and no capture is under way,
/// which is usually at once. A collector may drop a graph at any moment, and freeing CUDA objects
/// in the middle of a capture would spoil it. A forked child never destroys them.
void dispose(std::shared_ptr<Pool> pool, std::shared_ptr<const void> resources) noexcept;

/// While it lives, this thread's disposals are put off, so that it may hold a lock.
class DisposalPause {
 public:
  DisposalPause() noexcept;
  ~DisposalPause();
  DisposalPause(const DisposalPause&) = delete;
  DisposalPause& operator=(const DisposalPause&) = delete;

 private:
  bool was_busy_;
};

/// Destroys what `dispose` had to put off, if that is now possible.
void dispose_deferred() noexcept;

}  // namespace cudagraph_ext::detail
