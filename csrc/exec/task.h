#pragma once

#include <functional>

namespace cudagraph_ext::detail {

/// Work on the engine's one other thread, which lives only while there is some. The work must not
/// throw, need Python, or own anything: its owner waits for it before it goes. A `fork` and the
/// exit of the process wait only for the work that is running.
class Task {
 public:
  explicit Task(std::function<void()> work);
  /// Takes it out of the queue, or waits for it if it has begun.
  ~Task();
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;

  [[nodiscard]] bool done() const;
  /// Moves it to the head of the queue, and waits.
  void wait();

 private:
  friend class Worker;
  std::function<void()> work_;
};

}  // namespace cudagraph_ext::detail
