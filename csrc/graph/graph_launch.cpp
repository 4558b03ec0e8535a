#include <c10/cuda/CUDAGuard.h>

#include "../capture/recording.h"
#include "../driver/streams.h"
#include "graph_state.h"
#include "launch_log.h"
#include "options.h"

namespace cudagraph_ext::detail {
namespace {

/// How often each form of a wrapper's graph runs before they are compared.
constexpr int kTrials = 6;
/// The overlapped form costs more to launch, so it is kept only at this share of the plain time.
constexpr double kWorthOverlapping = 0.99;

ClockReading reading_of(const Executable& executable) {
  return executable.wiring().clock()->read();
}

}  // namespace

bool GraphState::contest_decided() const {
  return reading_of(*current_).count >= kTrials && reading_of(*rival_).count >= kTrials;
}

void GraphState::settle(Retired& retired) {
  if (!rival_) return;
  if (contest_decided() && !overlap_scrambled() &&
      static_cast<double>(reading_of(*current_).shortest) >
          kWorthOverlapping * static_cast<double>(reading_of(*rival_).shortest)) {
    current_.swap(rival_);
    recipe_.overlapped = false;
    statistics_.optimization_count = 0;
  }
  retired.push_back(std::move(rival_));
}

Executable& GraphState::next_contestant(Retired& retired) {
  if (overlap_scrambled() || contest_decided()) {
    settle(retired);
    return *current_;
  }
  return trials_ < 2 * kTrials && trials_++ % 2 == 1 ? *rival_ : *current_;
}

/// Node priorities override the launching stream's, so automatic ones would demote an urgent
/// caller.
void GraphState::yield_to(cudaStream_t stream, Retired& retired) {
  int priority = 0;
  check(cudaStreamGetPriority(stream, &priority), "read the stream's priority");
  if (priority >= 0) {
    ordinary_stream_ = stream;
    return;
  }
  Recipe recipe = recipe_;
  recipe.automatic_priorities = false;
  auto wiring = std::make_shared<Wiring>(*catalog_, recipe, current_->wiring().clock());
  replace(std::move(wiring), std::move(recipe), retired);
}

void GraphState::launch(c10::SmallVectorImpl<Copy>& gather, std::span<const Copy> scatter,
                        c10::cuda::CUDAStream stream) {
  try {
    const BackendOptions& options = current_options();
    {
      Retired retired;
      const std::lock_guard lock(mutex_);
      if (!current_) [[unlikely]] {
        require_captured();
      }
      if (ordinary_stream_ != stream.stream() && current_->wiring().has_automatic_priorities())
          [[unlikely]] {
        yield_to(stream, retired);
      }
      Executable& executable = rival_ ? next_contestant(retired) : *current_;
      if (options.log_kernel_launches) [[unlikely]] {
        log_launch(name_, *catalog_, toggles_.enabled());
      }
      const Recording& recording = catalog_->recording();
      const auto turn = recording.pool->take_turn(stream);
      if (!recording.rng_states.empty()) append_positions(recording.rng_states, gather);
      recording.side_streams.join(stream);
      executable.launch({gather.data(), gather.size()}, scatter, stream);
      recording.side_streams.fork(stream);
      ++statistics_.execution_count;
      statistics_.last_executed_at = std::chrono::system_clock::now();
      last_clock_ = executable.wiring().clock().get();
    }
    if (options.enable_synchronous_execution) [[unlikely]] {
      check(cudaStreamSynchronize(stream), "finish its replay");
    }
  } catch (const PoolRetired&) {
    throw;  // No failure: the wrapper knows it by its type, and runs the call another way.
  } catch (...) {
    rethrow(Errors::Counted);
  }
}

void GraphState::replay() {
  object_if_traced();
  c10::cuda::OptionalCUDAGuard guard;
  try {
    if (of_wrapper_) {
      throw GraphError("it comes from a wrapper, and runs only on the tensors of a call to that");
    }
    std::shared_ptr<const Catalog> catalog;
    {
      const std::lock_guard lock(mutex_);
      require_captured();
      catalog = catalog_;
    }
    guard.set_index(device_);
    if (current_options().enable_error_checking) {
      check(cudaGetLastError(), "replay while an earlier CUDA error is pending");
      if (const auto missing = catalog->recording().outside.missing()) {
        throw GraphError("cannot replay, because " + *missing +
                         " has been freed or moved. Keep it alive and change it in place, or "
                         "capture again.");
      }
    }
    if (is_capturing(c10::cuda::getCurrentCUDAStream(device_))) {
      throw CaptureError(
          "cannot replay inside a capture. Run the code that it recorded there instead.");
    }
  } catch (...) {
    rethrow(Errors::Counted);
  }
  c10::SmallVector<Copy, 8> stores;
  launch(stores, {}, c10::cuda::getCurrentCUDAStream(device_));
}

void Engine::launch(Graph& graph, c10::SmallVectorImpl<Copy>& gather, std::span<const Copy> scatter,
                    c10::cuda::CUDAStream stream) {
  state(graph).launch(gather, scatter, stream);
}

}  // namespace cudagraph_ext::detail
