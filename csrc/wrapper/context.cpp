#include "context.h"

#include <algorithm>

#include "../capture/recording.h"
#include "../graph/options.h"

namespace cudagraph_ext::detail {
namespace {

/// A report is for people, and a long-running program must not grow one without end.
constexpr size_t kMaxLines = 256;

template <class Line>
void add_once(std::vector<Line>& lines, const Line& line) {
  if (lines.size() < kMaxLines && std::ranges::find(lines, line) == lines.end()) {
    lines.push_back(line);
  }
}

/// "the call reads ... in 'encoder' at train.py:12. Keep ..."
std::string sentence(const Reason& reason) {
  return "the call " + reason.cause + (reason.module.empty() ? "" : " in '" + reason.module + "'") +
         (reason.location.empty() ? "" : " at " + reason.location) + ". " + reason.remedy;
}

}  // namespace

void WrapperContext::raise_if_strict(const Reason& reason) const {
  if (options.strict) throw CaptureError(subject() + " is strict, and " + sentence(reason));
}

void WrapperContext::explain(Call& call, const Reason& reason) {
  rules->note_fallback();
  {
    const std::lock_guard lock(mutex_);
    // A module and the segment that it then becomes find the same line.
    const auto same_line = std::ranges::find_if(reasons_, [&](const Reason& known) {
      return !known.location.empty() && known.location == reason.location &&
             known.module == reason.module && known.remedy == reason.remedy;
    });
    if (same_line != reasons_.end()) return;
    add_once(reasons_, reason);
    if (options.strict || warned_.size() >= kMaxLines || !warned_.insert(reason.cause).second)
      return;
  }
  call.warn(subject() + " falls back: " + sentence(reason));
}

void WrapperContext::note(const std::string& text) {
  const std::lock_guard lock(mutex_);
  add_once(notes_, text);
}

void WrapperContext::enter(const std::string& module, const std::shared_ptr<Graph>& graph) {
  const std::lock_guard lock(mutex_);
  std::erase_if(graphs_, [](const auto& entry) { return entry.second.expired(); });
  graphs_.emplace_back(module, graph);
}

std::vector<std::pair<std::string, std::shared_ptr<Graph>>> WrapperContext::graphs() const {
  std::vector<std::pair<std::string, std::shared_ptr<Graph>>> live;
  const std::lock_guard lock(mutex_);
  for (const auto& [module, weak] : graphs_) {
    if (auto graph = weak.lock()) live.emplace_back(module, std::move(graph));
  }
  return live;
}

int64_t WrapperContext::room() const {
  int64_t room = options.max_memory.value_or(0);
  if (!options.max_memory) {
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "read the device's memory size");
    room = static_cast<int64_t>(total / 4);
  }
  std::set<const Pool*> counted;
  for (const auto& [_, graph] : graphs()) {
    const Pool& pool = *Engine::recording(*graph).pool;
    if (counted.insert(&pool).second) room -= static_cast<int64_t>(pool.bytes());
  }
  return room;
}

bool WrapperContext::may_capture() const {
  return !frozen && current_options().enable_stream_capture;
}

std::shared_ptr<Pool> WrapperContext::shared_pool(c10::DeviceIndex device) const {
  const BackendOptions& backend = current_options();
  if (!backend.enable_memory_pooling) return nullptr;
  std::unique_lock lock(mutex_);
  const auto candidates = shared_pools_;
  lock.unlock();
  for (const auto& weak : candidates) {
    auto pool = weak.lock();
    if (pool && pool->device() == device && !pool->retired() &&
        pool->managed() == backend.enable_unified_memory) {
      return pool;
    }
  }
  return nullptr;
}

void WrapperContext::share(const std::shared_ptr<Pool>& pool) {
  if (!current_options().enable_memory_pooling || shared_pool(pool->device())) return;
  const std::lock_guard lock(mutex_);
  std::erase_if(shared_pools_, [](const auto& weak) { return weak.expired(); });
  shared_pools_.push_back(pool);
}

void WrapperContext::fill(Report& report) const {
  const std::lock_guard lock(mutex_);
  report.name = name();
  report.reasons = reasons_;
  report.notes = notes_;
}

void WrapperContext::clear() {
  frozen = false;
  const std::lock_guard lock(mutex_);
  graphs_.clear();
  shared_pools_.clear();
  reasons_.clear();
  notes_.clear();
}

}  // namespace cudagraph_ext::detail
