#include "gate.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <chrono>

namespace cudagraph_ext::detail {
namespace {

constexpr std::chrono::milliseconds kCapturesPatience{200};
constexpr std::chrono::seconds kAutogradsPatience{10};

}  // namespace

void Gate::Leave::operator()(Gate* gate) const {
  const std::lock_guard lock(gate->mutex_);
  if (--gate->inside_ == 0 && gate->closed_) gate->changed_.notify_all();
}

void Gate::Open::operator()(Gate* gate) const {
  const std::lock_guard lock(gate->mutex_);
  gate->closed_ = false;
  gate->changed_.notify_all();
}

Gate::Inside Gate::try_enter() {
  const std::lock_guard lock(mutex_);
  if (closed_) return nullptr;
  ++inside_;
  return Inside(this);
}

Gate::Inside Gate::enter() {
  std::unique_lock lock(mutex_);
  const auto is_open = [this] { return !closed_; };
  if (!is_in_backward_pass()) {
    changed_.wait(lock, is_open);
  } else {
    changed_.wait_for(lock, kAutogradsPatience, is_open);
  }
  ++inside_;
  return Inside(this);
}

Gate::Closed Gate::try_close() {
  Closed closed(this);
  std::unique_lock lock(mutex_);
  closed_ = true;
  if (!changed_.wait_for(lock, kCapturesPatience, [this] { return inside_ == 0; })) return nullptr;
  return closed;
}

Gate& device_gate() {
  static auto* gate = new Gate;
  return *gate;
}

Gate& backward_gate() {
  static auto* gate = new Gate;
  return *gate;
}

bool is_in_backward_pass() { return torch::autograd::get_current_graph_task_id() >= 0; }

}  // namespace cudagraph_ext::detail
