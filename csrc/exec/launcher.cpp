#include "launcher.h"

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <utility>

#include "../capture/recording.h"
#include "../ir/printable.h"
#include "launch_log.h"
#include "profiler.h"

namespace cudagraph_ext::detail {

void Launcher::launch(c10::SmallVectorImpl<Copy>& gather, std::span<const Copy> scatter,
                      c10::cuda::CUDAStream stream, LaunchOptions options, size_t step) {
  try {
    {
      Retired retired;
      const std::lock_guard lock(mutex_);
      require_loaded();
      Executable& executable = step == 0 ? choose(stream, retired) : resume();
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
      if (fuser_ && step + 1 == plan_.steps.size() && fuser_->is_checking_with(last_clock_)) {
        fuser_->note_launch();
      }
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

void Launcher::launch_stages(Executable& executable, size_t step, std::span<const Copy> gather,
                             std::span<const Copy> scatter, cudaStream_t stream) {
  const Recording& recording = captured_->recording();
  const std::vector<Stage>& stages = executable.lowered().stages;
  auto next = recording.checks.begin();
  for (size_t index = 0; index < stages.size(); ++index) {
    if (stages[index].step != step) continue;
    if (Profiler::watches(this) || Profiler::watches(owner)) [[unlikely]] {
      Profiler::note(name_, *captured_, executable, index);
    }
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

std::shared_ptr<const CapturedGraph> Launcher::captured() {
  const std::lock_guard lock(mutex_);
  return captured_;
}

LaunchCounts Launcher::counts() {
  const std::lock_guard lock(mutex_);
  LaunchCounts counts = counts_;
  counts.errors = errors_;
  counts.fusion_note = fusion_note_;
  if (current_) {
    counts.nodes = captured_->size();
    counts.launched_nodes = current_->lowered().launched_nodes;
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
  // An executable holds its clock until its launches have ended.
  std::erase_if(clocks_, [&](const std::shared_ptr<const Clock>& clock) {
    if (clock.use_count() > 1 || clock.get() == last_clock_) return false;
    counts_.total_nanoseconds += clock->read().total;
    return true;
  });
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
  Retired retired;
  const std::lock_guard lock(mutex_);
  LaunchPlan plan{.overlap = std::move(overlap),
                  .automatic_priorities = plan_.automatic_priorities,
                  .attributes = std::move(attributes)};
  const auto lowered = lower(*captured, plan,
                             current_          ? current_->lowered().clock
                             : clocks_.empty() ? new_clock()
                                               : clocks_.back());
  if (current_ && !groups_ && current_->try_update(lowered, captured->pool(), enabled)) {
    ++counts_.updates;
  } else {
    executable = Executable::make(lowered, captured->pool(), enabled);
    ++counts_.instantiations;
    current_.swap(executable);
  }
  if (plan.overlap && !plan_.overlap) ++counts_.optimizations;
  captured_.swap(captured);
  gains_nothing_ = false;
  retired.fuser = std::move(fuser_);
  groups_.reset();
  plan_ = std::move(plan);
  loaded_ = true;
}

void Launcher::load_for_contest(std::shared_ptr<const CapturedGraph> captured, LaunchPlan plan) {
  const std::vector<bool> all(captured->size(), true);
  const std::lock_guard lock(mutex_);
  captured_ = std::move(captured);
  if (plan.overlap && !plan.is_hurried) {
    rival_plan_ = plan;
    rival_plan_.overlap.reset();
    rival_ = instantiate(rival_plan_, new_clock(), all);
  }
  holds_contests_ = !plan.is_hurried;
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
  groups_ = original.groups_;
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
  retired.fuser = std::move(fuser_);
  captured = std::move(captured_);
  groups_.reset();
  plan_ = rival_plan_ = {};
}

void Launcher::set_enabled(std::span<const uint32_t> nodes, bool enabled) {
  Retired retired;
  const std::lock_guard lock(mutex_);
  const auto changes = [&](uint32_t node) { return current_->mask()[node] != enabled; };
  if (std::ranges::none_of(nodes, changes)) return;
  end_contest(retired);
  if (groups_ && !groups_->are_whole(nodes)) {
    std::vector<bool> wanted = current_->mask();
    for (const uint32_t node : nodes) wanted[node] = enabled;
    FusedGroups fewer = *groups_;
    if (fewer.yield_to(wanted)) replace(fewer.apply_to(plan_), retired);
    groups_ = std::move(fewer);
  }
  current_->set_enabled(nodes, enabled);
}

void Launcher::set_attributes(std::vector<NodeAttribute> attributes) {
  Retired retired;
  const std::lock_guard lock(mutex_);
  end_contest(retired);
  LaunchPlan plan = plan_;
  plan.attributes = std::move(attributes);
  std::optional<FusedGroups> fewer = groups_;
  if (fewer && fewer->yield_to(plan.attributes, *captured_)) plan = fewer->apply_to(plan);
  replace(std::move(plan), retired);
  groups_ = std::move(fewer);
}

}  // namespace cudagraph_ext::detail
