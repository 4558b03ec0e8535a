#include "task.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstdlib>
#include <list>
#include <mutex>
#include <thread>

namespace cudagraph_ext::detail {

/// A task is done once it is neither queued nor running.
class Workers {
 public:
  /// Never destroyed. A forked child gets new ones, since the old ones' waiters are not there.
  static Workers*& instance() {
    static Workers* workers = [] {
      pthread_atfork([] { instance()->pause().release(); }, [] { instance()->mutex_.unlock(); },
                     [] { instance() = new Workers; });
      std::atexit(stop);
      return new Workers;
    }();
    return workers;
  }

  static void stop() {
    const auto lock = instance()->pause();
    instance()->stopped_ = true;
    for (Crew& crew : instance()->crews_) crew.queue.clear();
  }

  void add(Task& task) {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    Crew& crew = crew_of(task);
    if (crew.threads < crew.most_threads) {
      std::thread([this, &crew] { run(crew); }).detach();
      ++crew.threads;
    }
    crew.queue.push_back(&task);
  }

  bool is_done(const Task& task) {
    const std::lock_guard lock(mutex_);
    return !is_pending(task);
  }

  void wait(Task& task, bool cancel) {
    std::unique_lock lock(mutex_);
    std::list<Task*>& queue = crew_of(task).queue;
    if (queue.remove(&task) > 0 && !cancel) queue.push_front(&task);
    changed_.wait(lock, [&] { return !is_pending(task); });
  }

  std::unique_lock<std::mutex> pause() {
    std::unique_lock lock(mutex_);
    ++pauses_;
    changed_.wait(lock, [&] { return running_.empty(); });
    --pauses_;
    changed_.notify_all();
    return lock;
  }

 private:
  struct Crew {
    unsigned most_threads = 1;
    unsigned threads = 0;
    std::list<Task*> queue{};
  };

  Crew& crew_of(const Task& task) { return crews_.at(static_cast<size_t>(task.queue_)); }

  [[nodiscard]] bool is_pending(const Task& task) {
    const auto has = [&](const auto& list) { return std::ranges::find(list, &task) != list.end(); };
    return has(running_) || has(crew_of(task).queue);
  }

  void run(Crew& crew) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, [&] { return pauses_ == 0; }), !crew.queue.empty()) {
      Task* task = crew.queue.front();
      running_.splice(running_.end(), crew.queue, crew.queue.begin());
      lock.unlock();
      task->work_();
      lock.lock();
      running_.remove(task);
      changed_.notify_all();
    }
    --crew.threads;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::array<Crew, 2> crews_{Crew{},
                             Crew{std::clamp(std::thread::hardware_concurrency() / 2, 1U, 8U)}};
  std::list<Task*> running_;
  int pauses_ = 0;
  bool stopped_ = false;
};

namespace {

/// NVRTC makes static objects as it goes, and `exit` would destroy those before it calls an older
/// handler. The main thread's own objects go before any of them.
[[maybe_unused]] const bool kStopsFirst = [] {
  struct Stop {
    ~Stop() { Workers::stop(); }
  };
  if (gettid() != getpid()) return false;
  thread_local const Stop stop;
  return true;
}();

}  // namespace

Task::Task(std::function<void()> work, Queue queue) : work_(std::move(work)), queue_(queue) {
  Workers::instance()->add(*this);
}

Task::~Task() { Workers::instance()->wait(*this, true); }
bool Task::done() const { return Workers::instance()->is_done(*this); }
void Task::wait() { Workers::instance()->wait(*this, false); }
std::unique_lock<std::mutex> Task::pause_all() { return Workers::instance()->pause(); }

}  // namespace cudagraph_ext::detail
