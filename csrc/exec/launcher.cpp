#include "launcher.h"

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <utility>

#include "../capture/recording.h"
#include "../driver/streams.h"
#include "../ir/printable.h"
#include "launch_log.h"

namespace cudagraph_ext::detail {
namespace {

/// Overlap costs a plan and an instantiation, which a shape that comes seldom never pays back.
constexpr int64_t kLaunchesBeforeOverlap = 16;
/// A clock's reading is never in the processor's cache.
constexpr int64_t kLaunchesPerReading = 64;

Contest::Timing timing_of(const Executable& executable) {
  const ClockReading reading = executable.lowered().clock->read();
  return {reading.count, reading.shortest};
}

}  // namespace

void Launcher::launch(c10::SmallVectorImpl<Copy>& gather, std::span<const Copy> scatter,
                      c10::cuda::CUDAStream stream, LaunchOptions options, size_t step) {
  try {
    {
      Retired retired;
      const std::lock_guard lock(mutex_);
      require_loaded();
      const bool on_rival = step > 0 && rival_ && rival_->lowered().clock.get() == last_clock_;
      Executable& executable = step == 0 ? choose(stream, retired) : on_rival ? *rival_ : *current_;
      if (options.log && step == 0) [[unlikely]] {
        log_launch(name_, *captured_, executable.mask());
      }
      const Recording& recording = captured_->recording();
      const auto turn = recording.pool->take_turn(stream);
      const RngStates& rng_states = recording.rng_states_of(step);
      if (!rng_states.empty()) append_positions(rng_states, gather);
      recording.side_streams.join(stream);
      launch_stages(executable, step, {gather.data(), gather.size()}, scatter, stream);
      recording.side_streams.fork(stream);
      if (step == 0) ++counts_.launches;
      counts_.last_launched_at = std::chrono::system_clock::now();
      last_clock_ = executable.lowered().clock.get();
    }
    if (options.synchronize) [[unlikely]] {
      check(cudaStreamSynchronize(stream), "finish its replay");
    }
  } catch (const PoolRetired&) {
    throw;  // No failure: the wrapper knows it by its type, and runs the call another way.
  } catch (const CheckFailed&) {
    throw;
  } catch (...) {
    rethrow(Errors::Counted);
  }
}

Executable& Launcher::choose(cudaStream_t stream, Retired& retired) {
  if (plan_.overlap_later && counts_.launches >= kLaunchesBeforeOverlap) [[unlikely]] {
    start_improvement();
    if (improvement_->task->done()) adopt_improvement(retired);
  }
  if (gpu_time() == 0 || counts_.launches % kLaunchesPerReading == 0) [[unlikely]] {
    gpu_time_ = static_cast<int64_t>(timing_of(*current_).shortest);
  }
  if (ordinary_stream_ != stream && current_->lowered().automatic_priorities) [[unlikely]] {
    yield_to(stream, retired);
  }
  return rival_ ? next_contestant(retired) : *current_;
}

void Launcher::launch_stages(Executable& executable, size_t step, std::span<const Copy> gather,
                             std::span<const Copy> scatter, cudaStream_t stream) {
  const Recording& recording = captured_->recording();
  const std::vector<Stage>& stages = executable.lowered().stages;
  auto next = recording.checks.begin();
  for (size_t index = 0; index < stages.size(); ++index) {
    if (stages[index].step != step) continue;
    executable.launch(index, gather, scatter, stream);
    if (stages[index].tail) return;
    check(cudaStreamSynchronize(stream), "wait for a value that it reads");
    for (; next != recording.checks.end() && next->node < stages[index].end_node; ++next) {
      const std::string_view found(next->found, next->expected.bytes.size());
      if (executable.mask()[next->node] && next->expected.accepts(found)) continue;
      copy_now(stream, plan_.undo);
      take_back_positions(recording.rng_states, gather.last(2 * recording.rng_states.size()));
      throw CheckFailed{next->expected.reason};
    }
  }
}

Executable& Launcher::next_contestant(Retired& retired) {
  if (Contest::is_decided(timing_of(*current_), timing_of(*rival_))) end_contest(retired);
  return rival_ && contest_.next() == Contest::Form::Plain ? *rival_ : *current_;
}

void Launcher::end_contest(Retired& retired) {
  if (!rival_) return;
  if (Contest::winner(timing_of(*current_), timing_of(*rival_)) == Contest::Form::Plain) {
    current_.swap(rival_);
    plan_.overlap.reset();
    counts_.optimizations = 0;
  }
  retired.push_back(std::move(rival_));
}

void Launcher::start_improvement() {
  if (improvement_) return;
  auto improvement = std::make_unique<Improvement>();
  improvement->task.emplace(
      [this, &made = *improvement, plan = plan_, clock = new_clock()]() mutable {
        try {
          const RelaxedThread relaxed;
          check(cudaSetDevice(device_), "choose its device");
          plan.overlap = plan_overlap(*captured_);
          if (!plan.overlap) return;
          made.executable = Executable::make(lower(*captured_, plan, clock), captured_->pool(),
                                             std::vector<bool>(captured_->size(), true));
          made.overlap = std::move(plan.overlap);
        } catch (const std::exception&) {
          cudaGetLastError();  // The plain form stays.
        }
      });
  improvement_ = std::move(improvement);
}

/// Toggles would make a contest unfair, so with those there is none.
void Launcher::adopt_improvement(Retired& retired) {
  if (improvement_->executable) improvement_->executable->switch_to(current_->mask());
  const auto made = std::move(improvement_);
  plan_.overlap_later = false;
  if (!made->executable) return;
  plan_.overlap = made->overlap;
  rival_ = std::exchange(current_, std::move(made->executable));
  ++counts_.instantiations;
  ++counts_.optimizations;
  if (std::ranges::count(current_->mask(), false) > 0) end_contest(retired);
}

void Launcher::drop_improvement(Retired& retired) {
  if (!improvement_) return;
  improvement_->task.reset();
  retired.push_back(std::move(improvement_->executable));
  improvement_.reset();
}

void Launcher::hasten() {
  const std::lock_guard lock(mutex_);
  const c10::cuda::CUDAGuard guard(device_);
  if (plan_.overlap_later) start_improvement();
}

void Launcher::settle() {
  Retired retired;
  const std::lock_guard lock(mutex_);
  const c10::cuda::CUDAGuard guard(device_);
  if (plan_.overlap_later) {
    start_improvement();
    improvement_->task->wait();
    adopt_improvement(retired);
  }
  end_contest(retired);
}

/// Node priorities override the launching stream's, so automatic ones would demote an urgent
/// caller.
void Launcher::yield_to(cudaStream_t stream, Retired& retired) {
  int priority = 0;
  check(cudaStreamGetPriority(stream, &priority), "read the stream's priority");
  if (priority >= 0) {
    ordinary_stream_ = stream;
    return;
  }
  LaunchPlan plan = plan_;
  plan.automatic_priorities = false;
  replace(std::move(plan), retired);
}

std::shared_ptr<const CapturedGraph> Launcher::captured() {
  const std::lock_guard lock(mutex_);
  return captured_;
}

LaunchCounts Launcher::counts() {
  const std::lock_guard lock(mutex_);
  LaunchCounts counts = counts_;
  counts.errors = errors_;
  if (current_) {
    counts.nodes = captured_->size();
    counts.edges = static_cast<int64_t>(current_->lowered().edges.size());
    counts.bytes = static_cast<int64_t>(captured_->pool()->bytes());
  }
  for (const auto& clock : clocks_) {
    const ClockReading reading = clock->read();
    counts.total_nanoseconds += reading.total;
    if (reading.count > 0 && (counts.last_nanoseconds == 0 || clock.get() == last_clock_)) {
      counts.last_nanoseconds = reading.last;
    }
  }
  return counts;
}

void Launcher::rethrow(Errors errors) {
  if (errors == Errors::Counted) count_error();
  const std::string prefix = "graph " + in_quotes(name_) + ": ";
  try {
    throw;
  } catch (const CaptureError& error) {
    throw CaptureError(prefix + error.what());
  } catch (const GraphError& error) {
    throw GraphError(prefix + error.what());
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(prefix + error.what());
  }
}

void Launcher::require_loaded() const {
  if (!loaded()) [[unlikely]] {
    throw GraphError("it holds no capture. Capture it first, or again after a reset.");
  }
}

std::shared_ptr<const Clock> Launcher::new_clock() {
  return clocks_.emplace_back(std::make_shared<const Clock>(device_));
}

Executable::Pointer Launcher::instantiate(const LaunchPlan& plan,
                                          std::shared_ptr<const Clock> clock,
                                          const std::vector<bool>& enabled) {
  auto executable =
      Executable::make(lower(*captured_, plan, std::move(clock)), captured_->pool(), enabled);
  ++counts_.instantiations;
  return executable;
}

void Launcher::replace(LaunchPlan plan, Retired& retired) {
  drop_improvement(retired);
  auto executable = instantiate(plan, current_->lowered().clock, current_->mask());
  retired.push_back(std::exchange(current_, std::move(executable)));
  plan_ = std::move(plan);
}

void Launcher::load(std::shared_ptr<const CapturedGraph> captured,
                    std::vector<NodeAttribute> attributes, std::shared_ptr<const Overlap> overlap,
                    const std::vector<bool>& enabled) {
  Executable::Pointer executable;
  const std::lock_guard lock(mutex_);
  LaunchPlan plan{.overlap = std::move(overlap),
                  .automatic_priorities = plan_.automatic_priorities,
                  .attributes = std::move(attributes)};
  const auto lowered = lower(*captured, plan, clocks_.empty() ? new_clock() : clocks_.back());
  if (current_ && current_->try_update(lowered, captured->pool(), enabled)) {
    ++counts_.updates;
  } else {
    executable = Executable::make(lowered, captured->pool(), enabled);
    ++counts_.instantiations;
    current_.swap(executable);
  }
  if (plan.overlap && !plan_.overlap) ++counts_.optimizations;
  captured_.swap(captured);
  gains_nothing_ = false;
  plan_ = std::move(plan);
  loaded_ = true;
}

void Launcher::load_for_contest(std::shared_ptr<const CapturedGraph> captured, LaunchPlan plan) {
  const std::vector<bool> all(captured->size(), true);
  const std::lock_guard lock(mutex_);
  captured_ = std::move(captured);
  if (plan.overlap && !plan.overlap->scrambled) {
    LaunchPlan plain = plan;
    plain.overlap.reset();
    rival_ = instantiate(plain, new_clock(), all);
  }
  current_ = instantiate(plan, new_clock(), all);
  counts_.optimizations = plan.overlap ? 1 : 0;
  plan_ = std::move(plan);
  loaded_ = true;
}

void Launcher::copy_from(Launcher& original) {
  Retired retired;
  const std::scoped_lock lock(mutex_, original.mutex_);
  original.end_contest(retired);
  captured_ = original.captured_;
  plan_ = original.plan_;
  current_ = instantiate(plan_, new_clock(), original.current_->mask());
  loaded_ = true;
}

// The clocks stay, since launches may still be in flight and their times count.
void Launcher::unload() {
  std::shared_ptr<const CapturedGraph> captured;
  Retired retired;
  const std::lock_guard lock(mutex_);
  loaded_ = false;
  drop_improvement(retired);
  retired.push_back(std::move(current_));
  retired.push_back(std::move(rival_));
  captured = std::move(captured_);
  plan_ = {};
}

void Launcher::set_enabled(std::span<const uint32_t> nodes, bool enabled) {
  Retired retired;
  const std::lock_guard lock(mutex_);
  const auto changes = [&](uint32_t node) { return current_->mask()[node] != enabled; };
  if (rival_ && std::ranges::any_of(nodes, changes)) end_contest(retired);
  current_->set_enabled(nodes, enabled);
}

void Launcher::set_attributes(std::vector<NodeAttribute> attributes) {
  Retired retired;
  const std::lock_guard lock(mutex_);
  end_contest(retired);
  LaunchPlan plan = plan_;
  plan.attributes = std::move(attributes);
  replace(std::move(plan), retired);
}

bool Launcher::optimize() {
  Retired retired;
  const std::lock_guard lock(mutex_);
  end_contest(retired);
  if (plan_.overlap || gains_nothing_) return false;
  LaunchPlan plan = plan_;
  plan.overlap_later = false;
  plan.overlap = plan_overlap(*captured_);
  gains_nothing_ = !plan.overlap;
  if (gains_nothing_) return false;
  replace(std::move(plan), retired);
  ++counts_.optimizations;
  return true;
}

}  // namespace cudagraph_ext::detail
