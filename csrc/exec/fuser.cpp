#include "fuser.h"

#include <c10/cuda/CUDAGuard.h>

#include "../capture/pool.h"
#include "../driver/copy.h"
#include "../driver/error.h"
#include "../driver/streams.h"

namespace cudagraph_ext::detail {
namespace {

/// A disabled group cannot be checked, so the check waits this many launches for one without any.
constexpr int kLaunchesToPutOff = 16;

/// From the driver's stream-ordered allocator, as `cudaFree` waits for the whole device.
std::shared_ptr<uint64_t> make_checksums(size_t count, c10::DeviceIndex device) {
  const auto release = [device](uint64_t* words) {
    try {
      const RelaxedThread relaxed;
      const c10::cuda::CUDAGuard guard(device);
      const BorrowedStream stream(device, 0);
      check(cudaFreeAsync(words, stream.get()), "free checksums");
      check(cudaStreamSynchronize(stream.get()), "free checksums");
    } catch (const std::exception&) {
      cudaGetLastError();  // The context is lost, and its memory with it.
    }
  };
  const BorrowedStream stream(device, 0);
  void* words = nullptr;
  check(cudaMallocAsync(&words, count * sizeof(uint64_t), stream.get()), "allocate checksums");
  std::shared_ptr<uint64_t> owner(static_cast<uint64_t*>(words), release);
  check(cudaMemsetAsync(words, 0, count * sizeof(uint64_t), stream.get()), "clear checksums");
  check(cudaStreamSynchronize(stream.get()), "clear checksums");
  return owner;
}

}  // namespace

Fuser::Fuser(std::shared_ptr<const CapturedGraph> captured, bool overlaps,
             std::shared_ptr<const Clock> check_clock, std::shared_ptr<const Clock> fused_clock)
    : captured_(std::move(captured)),
      check_clock_(std::move(check_clock)),
      fused_clock_(std::move(fused_clock)) {
  start([this, overlaps] { groups.emplace(*captured_, overlaps); });
}

void Fuser::start(std::function<void()> work) {
  task_.emplace([this, work = std::move(work)] {
    try {
      const RelaxedThread relaxed;
      check(cudaSetDevice(captured_->device()), "choose its device");
      work();
    } catch (const std::exception& error) {
      cudaGetLastError();
      failure_ = error.what();
    }
  });
}

void Fuser::instantiate(LaunchPlan present) {
  const std::vector<bool> all(captured_->size(), true);
  if (!launched_) {
    if (!checksums_) checksums_ = make_checksums(groups->size(), captured_->pool()->device());
    check_ =
        Executable::make(lower(*captured_, groups->apply_to(present, checksums_), check_clock_),
                         captured_->pool(), all);
  }
  plan = groups->apply_to(std::move(present));
  fused = Executable::make(lower(*captured_, plan, fused_clock_), captured_->pool(), all);
}

void Fuser::judge() {
  std::vector<uint64_t> found(groups->size());
  const RelaxedThread relaxed;
  read_now(BorrowedStream(captured_->device(), 0).get(),
           {checksums_.get(), found.data(), found.size() * sizeof(uint64_t)}, "read checksums");
  groups->judge(found, *captured_);
  checksums_.reset();
  judged_ = true;
}

Fuser::State Fuser::try_advance(Present present, bool wait, Retired& retired) {
  for (bool has_started = false;; has_started = true) {
    if (task_ && wait) task_->wait();
    if (task_ && !task_->done()) return State::Working;
    task_.reset();
    if (!groups || !failure_.empty() || (has_started && !fused)) break;
    if (!groups->are_compiled(wait)) return State::Working;
    if (launched_ && !judged_) {
      if (wait) captured_->pool()->wait();
      if (check_clock_->read().count == 0) return State::Working;
      judge();
      retired.push_back(std::move(check_));
    }
    groups->yield_to(present.enabled);
    groups->yield_to(present.plan.attributes, *captured_);
    if (groups->used() == 0) break;
    if (fused && plan.fused.size() == groups->used() &&
        plan.attributes == present.plan.attributes &&
        plan.automatic_priorities == present.plan.automatic_priorities) {
      if (judged_) return State::Finished;
      const bool is_due = groups->are_enabled(present.enabled) || ++put_off_ > kLaunchesToPutOff;
      return is_due ? State::NeedsLaunch : State::Working;
    }
    retired.push_back(std::move(check_));
    retired.push_back(std::move(fused));
    start([this, wanted = present.plan] { instantiate(wanted); });
  }
  retired.push_back(std::move(fused));
  return State::Finished;
}

Fuser::State Fuser::advance(Present present, bool wait, Retired& retired) {
  try {
    return try_advance(present, wait, retired);
  } catch (const GraphError& error) {
    failure_ = error.what();
    retired.push_back(std::move(fused));
    return State::Finished;
  }
}

Executable& Fuser::check_form(const std::vector<bool>& enabled) {
  groups->put_back_disabled(enabled);
  check_->switch_to(enabled);
  return *check_;
}

std::string Fuser::note() const {
  if (!failure_.empty()) return "Kernels run unfused: " + failure_ + ".";
  return groups ? groups->note() : "";
}

}  // namespace cudagraph_ext::detail
