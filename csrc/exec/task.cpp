#include "task.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <list>
#include <mutex>
#include <thread>

namespace cudagraph_ext::detail {

/// A task is done once it is neither queued nor running.
class Worker {
 public:
  /// Never destroyed. A forked child gets a new one, since the old one's waiters are not there.
  static Worker*& instance() {
    static Worker* worker = [] {
      pthread_atfork([] { instance()->pause().release(); }, [] { instance()->mutex_.unlock(); },
                     [] { instance() = new Worker; });
      std::atexit([] {
        const auto lock = instance()->pause();
        instance()->stopped_ = true;
        instance()->queue_.clear();
      });
      return new Worker;
    }();
    return worker;
  }

  void add(Task& task) {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    if (!has_thread_) std::thread([this] { run(); }).detach();
    has_thread_ = true;
    queue_.push_back(&task);
  }

  bool is_done(const Task& task) {
    const std::lock_guard lock(mutex_);
    return !is_pending(task);
  }

  void wait(Task& task, bool cancel) {
    std::unique_lock lock(mutex_);
    if (queue_.remove(&task) > 0 && !cancel) queue_.push_front(&task);
    changed_.wait(lock, [&] { return !is_pending(task); });
  }

 private:
  [[nodiscard]] bool is_pending(const Task& task) const {
    return running_ == &task || std::ranges::find(queue_, &task) != queue_.end();
  }

  /// No task runs while the result is held.
  std::unique_lock<std::mutex> pause() {
    std::unique_lock lock(mutex_);
    ++pauses_;
    changed_.wait(lock, [&] { return running_ == nullptr; });
    --pauses_;
    changed_.notify_all();
    return lock;
  }

  void run() {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, [&] { return pauses_ == 0; }), !queue_.empty()) {
      running_ = queue_.front();
      queue_.pop_front();
      lock.unlock();
      running_->work_();
      lock.lock();
      running_ = nullptr;
      changed_.notify_all();
    }
    has_thread_ = false;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Task*> queue_;
  Task* running_ = nullptr;
  int pauses_ = 0;
  bool has_thread_ = false;
  bool stopped_ = false;
};

Task::Task(std::function<void()> work) : work_(std::move(work)) { Worker::instance()->add(*this); }
Task::~Task() { Worker::instance()->wait(*this, true); }
bool Task::done() const { return Worker::instance()->is_done(*this); }
void Task::wait() { Worker::instance()->wait(*this, false); }

}  // namespace cudagraph_ext::detail
