// How a launcher comes to a better form, overlapped and then fused, and chooses between two.

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <utility>

#include "../driver/streams.h"
#include "launcher.h"

namespace cudagraph_ext::detail {
namespace {

/// Overlap costs a plan and an instantiation, which a shape that comes seldom never pays back.
constexpr int64_t kLaunchesBeforeOverlap = 16;
/// A clock's reading is never in the processor's cache.
constexpr int64_t kLaunchesPerReading = 64;

Contest::Timing timing_of(const Executable& executable) {
  const ClockReading reading = executable.lowered().clock->read();
  return {reading.count, reading.shortest, reading.repeats};
}

}  // namespace

Executable& Launcher::choose(cudaStream_t stream, Retired& retired) {
  if (plan_.overlap_later && counts_.launches >= kLaunchesBeforeOverlap) [[unlikely]] {
    start_improvement();
    if (improvement_->task->done()) adopt_improvement(retired);
  }
  if (ordinary_stream_ != stream && current_->lowered().automatic_priorities) [[unlikely]] {
    yield_to(stream, retired);
  }
  if (fuser_ || (plan_.fuse_after && counts_.launches >= *plan_.fuse_after)) [[unlikely]] {
    if (advance_fusion(plan_.is_hurried, retired)) return fuser_->check_form(current_->mask());
    if (ordinary_stream_ != stream && current_->lowered().automatic_priorities) {
      yield_to(stream, retired);
    }
  }
  if (gpu_time() == 0 || counts_.launches % kLaunchesPerReading == 0) [[unlikely]] {
    gpu_time_ = static_cast<int64_t>(timing_of(*current_).shortest);
  }
  return rival_ ? next_contestant(retired) : *current_;
}

Executable& Launcher::resume() {
  if (fuser_ && fuser_->is_checking_with(last_clock_)) return fuser_->check_form(current_->mask());
  return rival_ && rival_->lowered().clock.get() == last_clock_ ? *rival_ : *current_;
}

/// Toggles would make a contest unfair, so with those there is none.
void Launcher::challenge_with(Executable::Pointer executable, LaunchPlan plan, Retired& retired) {
  executable->switch_to(current_->mask());
  rival_ = std::exchange(current_, std::move(executable));
  rival_plan_ = std::exchange(plan_, std::move(plan));
  contest_ = {};
  ++counts_.instantiations;
  if (std::ranges::count(current_->mask(), false) > 0) end_contest(retired);
}

Executable& Launcher::next_contestant(Retired& retired) {
  if (Contest::is_decided(timing_of(*current_), timing_of(*rival_))) end_contest(retired);
  return rival_ && contest_.next() == Contest::Form::Old ? *rival_ : *current_;
}

void Launcher::end_contest(Retired& retired) {
  if (!rival_) return;
  if (Contest::winner(timing_of(*current_), timing_of(*rival_)) == Contest::Form::Old) {
    current_.swap(rival_);
    if (!groups_) counts_.optimizations = 0;
    overlap_has_lost_ |= !groups_;
    groups_.reset();
    rival_plan_.fuse_after = plan_.fuse_after;
    std::swap(plan_, rival_plan_);
  }
  rival_plan_ = {};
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

void Launcher::adopt_improvement(Retired& retired) {
  if (improvement_->executable) improvement_->executable->switch_to(current_->mask());
  const auto made = std::move(improvement_);
  plan_.overlap_later = false;
  if (!made->executable) return;
  LaunchPlan plan = plan_;
  plan.overlap = made->overlap;
  ++counts_.optimizations;
  challenge_with(std::move(made->executable), std::move(plan), retired);
}

void Launcher::drop_improvement(Retired& retired) {
  if (!improvement_) return;
  improvement_->task.reset();
  retired.push_back(std::move(improvement_->executable));
  improvement_.reset();
}

void Launcher::start_fusion() {
  plan_.fuse_after.reset();
  fuser_ = std::make_unique<Fuser>(captured_, !overlap_has_lost_, new_clock(), new_clock());
}

bool Launcher::advance_fusion(bool wait, Retired& retired) {
  if (plan_.overlap_later) return false;
  if (!fuser_) start_fusion();
  const Fuser::State state = fuser_->advance({plan_, current_->mask()}, wait, retired);
  if (state != Fuser::State::Finished) return state == Fuser::State::NeedsLaunch;
  Fuser& done = *(retired.fuser = std::move(fuser_));
  fusion_note_ = done.note();
  if (!done.fused) return false;
  end_contest(retired);
  challenge_with(std::move(done.fused), std::move(done.plan), retired);
  groups_ = std::move(done.groups);
  if (!holds_contests_) end_contest(retired);
  return false;
}

void Launcher::hasten() {
  const std::lock_guard lock(mutex_);
  const c10::cuda::CUDAGuard guard(device_);
  if (plan_.overlap_later) start_improvement();
  if (plan_.fuse_after) start_fusion();
}

void Launcher::settle(Fusion fusion) {
  Retired retired;
  const std::lock_guard lock(mutex_);
  const c10::cuda::CUDAGuard guard(device_);
  if (plan_.overlap_later) {
    start_improvement();
    improvement_->task->wait();
    adopt_improvement(retired);
  }
  if (fusion == Fusion::Drop) {
    plan_.fuse_after.reset();
    retired.fuser = std::move(fuser_);
  }
  if (fuser_ || plan_.fuse_after) advance_fusion(true, retired);
  end_contest(retired);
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
  overlap_has_lost_ = false;
  ++counts_.optimizations;
  return true;
}

bool Launcher::fuse() {
  Retired retired;
  const std::lock_guard lock(mutex_);
  if (groups_) return false;
  const bool is_new = !fuser_;
  plan_.overlap_later = false;
  drop_improvement(retired);
  advance_fusion(true, retired);
  return is_new && fuser_;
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
  end_contest(retired);
  LaunchPlan plan = plan_;
  plan.automatic_priorities = false;
  replace(std::move(plan), retired);
}

}  // namespace cudagraph_ext::detail
