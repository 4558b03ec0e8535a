#pragma once

#include <cstdint>
#include <functional>
#include <mutex>

namespace cudagraph_ext::detail {

/// Work on one of the engine's other threads, which live only while there is some. The work must
/// not throw, need Python, or own anything: its owner waits for it before it goes. A `fork` and the
/// exit of the process wait only for the work that is running.
class Task {
 public:
  /// Graphs are made by one thread, as the driver would make several take turns.
  enum class Queue : uint8_t { Graphs, Compiler };

  explicit Task(std::function<void()> work, Queue queue = Queue::Graphs);
  /// Takes it out of the queue, or waits for it if it has begun.
  ~Task();
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;

  [[nodiscard]] bool done() const;
  /// Moves it to the head of the queue, and waits.
  void wait();

  /// Waits for the tasks that are running. None runs while the result is held.
  [[nodiscard]] static std::unique_lock<std::mutex> pause_all();

 private:
  friend class Workers;
  std::function<void()> work_;
  Queue queue_;
};

}  // namespace cudagraph_ext::detail
