#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>

namespace cudagraph_ext::detail {

/// Keeps a capture apart from other threads' work that cannot go with one. Any number of threads
/// may be inside, and one capture closes it.
class Gate {
 public:
  struct Leave {
    void operator()(Gate* gate) const;
  };
  struct Open {
    void operator()(Gate* gate) const;
  };
  using Inside = std::unique_ptr<Gate, Leave>;
  using Closed = std::unique_ptr<Gate, Open>;

  /// Null while it is closed.
  [[nodiscard]] Inside try_enter();
  /// Waits until it is open. One of autograd's threads waits only for a while, since the capture
  /// may need that thread.
  [[nodiscard]] Inside enter();
  /// Keeps others out, and waits a moment for those inside. Null if they stay. Only the holder of
  /// the capture turn may call it.
  [[nodiscard]] Closed try_close();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  int inside_ = 0;
  bool closed_ = false;
};

/// Closed during a wrapper's capture. CUDA fails a wait for the whole device at such a time, and
/// the capture with it, so whoever is about to wait enters this first.
Gate& device_gate();

/// Closed during a capture that uses the leaves' gradient nodes. A backward pass that reached one
/// of those would run on the capturing stream, so each outermost pass enters this first.
Gate& backward_gate();
bool is_in_backward_pass();

}  // namespace cudagraph_ext::detail
