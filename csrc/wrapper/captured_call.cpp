#include "captured_call.h"

#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "../capture/capture_turn.h"
#include "../capture/fft_plans.h"
#include "../compat/versions.h"
#include "../graph/options.h"
#include "padding/padding.h"

namespace cudagraph_ext::detail {
namespace {

/// A launch of more nodes than this takes long enough to let other threads have the interpreter.
constexpr size_t kLongLaunch = 32;

}  // namespace

// The pool's memory can go back to the device only if no block of it is held when the graph goes.
CapturedCall::~CapturedCall() {
  backup_storage.clear();
  [[maybe_unused]] const Outputs dropped = std::move(outputs);
}

VersionBumps take_back_versions(const Outside& outside) {
  VersionBumps bumped;
  std::unordered_set<const void*> counted;
  for (const OutsideTensor& guard : outside.tensors) {
    if (guard.tensor.expired()) continue;
    const c10::TensorImpl& tensor = *guard.tensor._unsafe_get_target();
    const uint32_t bumps = version_of(tensor) - guard.version;
    if (!counted.insert(identity_of(tensor.version_counter())).second || bumps == 0) continue;
    set_version(tensor, guard.version);
    bumped.emplace_back(guard.tensor, bumps);
  }
  return bumped;
}

void CapturedCall::learn_writes(const Recording& recording) {
  const auto& storages = recording.outside.storages;
  if (std::ranges::none_of(storages, &OutsideStorage::written) &&
      std::ranges::none_of(inputs.spans(), &Inputs::Span::written)) {
    return;
  }
  for (const OutsideStorage& guard : storages)
    outside_written_.emplace_back(guard.data, guard.written);
  std::ranges::sort(outside_written_);
}

bool CapturedCall::entangled(at::TensorList tensors) const {
  if (outside_written_.empty()) return false;
  return std::ranges::any_of(inputs.spans(), [&](const Inputs::Span& span) {
    const void* data = storage_data(tensors[span.leader].storage());
    const auto found = std::ranges::lower_bound(outside_written_, std::pair(data, false));
    return found != outside_written_.end() && found->first == data &&
           (found->second || span.written);
  });
}

bool CapturedCall::alive() const {
  return has_its_kernels() && !recording().pool->retired() && recording().outside.holds();
}

bool CapturedCall::has_its_kernels() const {
  return launcher->loaded() && (!fft_plan_losses || fft_plan_losses == detail::fft_plan_losses()) &&
         kernels.holds() && extension_settings.hold();
}

Match CapturedCall::check(at::TensorList tensors) const {
  if (!alive() || (rnn_dropout && rnn_dropout_needs_reseeding(recording().pool->device()))) {
    return Match::Gone;
  }
  const bool toggled = std::ranges::any_of(inner_toggles, [](auto& it) { return it->load(); });
  if (toggled || !extension_settings.hold_on_this_thread()) return Match::Differs;
  return gradients.hold() && !entangled(tensors) ? Match::Holds : Match::Differs;
}

Tensors CapturedCall::run(Call& call, at::TensorList tensors, std::vector<Position>* positions,
                          Padding* padding) {
  if (!steps.empty()) return run_steps(call, tensors);
  Pool& pool = *recording().pool;
  const c10::cuda::CUDAGuard device(pool.device());
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(pool.device());
  Loan* loan = outputs.loan();
  std::unique_lock<std::mutex> lending;
  if (loan != nullptr) {
    lending = std::unique_lock(loan->mutex, std::try_to_lock);
    if (!lending) throw StillOnLoan();
  }
  const bool checks = !recording().checks.empty();
  Tensors dropped = checks ? Tensors() : gradients.drop(outputs);
  if (loan != nullptr) {
    if (std::exchange(launched_, true) && !loan->is_over(stream)) {
      gradients.undo_drop(outputs);
      throw StillOnLoan();
    }
    loan->begin(stream);
  }

  Copies all;
  const Outputs::Storages storages = outputs.allocate(all);
  Copies gather(call.refills.begin(), call.refills.end());
  Copies scatter;
  add_transfers(0, tensors, all, {}, gather, scatter);
  if (padding != nullptr) padding->reshape(*this, tensors, gather, scatter);
  const size_t first_rng_store = gather.size();
  const auto launch = [&] { launcher->launch(gather, scatter, stream, launch_options()); };
  // A launch may wait for a generator that a capture holds, and that capture for the interpreter.
  if (checks || source->size() > kLongLaunch || !recording().rng_states.empty() ||
      CaptureTurn::is_taken()) {
    call.frontend.unlocked(launch);
  } else {
    launch();
  }

  // From here on the host works while the GPU does.
  for (size_t i = first_rng_store; positions != nullptr && i < gather.size(); i += 2) {
    positions->push_back({gather[i].value, gather[i + 1].value});
  }
  dropped.clear();
  Tensors built = publish(storages, tensors);
  gradients.after_launch(built);
  built.resize(result_count);
  if (padding != nullptr) padding->trim(built, tensors);
  mark_spent(built);
  return built;
}

void CapturedCall::mark_spent(at::TensorList built) const {
  if (spent.empty()) return;
  const auto node = compat::make_node<torch::autograd::Error>(
      "Trying to backward through the graph a second time: the wrapped call has run this backward "
      "pass already, and its saved tensors have been freed.");
  for (const size_t index : spent) torch::autograd::set_history(built[index], node);
}

Tensors CapturedCall::publish(const Outputs::Storages& storages, at::TensorList tensors) {
  inputs.bump_versions(tensors);
  for (const auto& [tensor, bumps] : version_bumps) {
    set_version(*tensor._unsafe_get_target(), version_of(*tensor._unsafe_get_target()) + bumps);
  }
  // The call may have made a result on such a stream, so that its caller need not do this.
  for (const c10::cuda::CUDAStream side : recording().side_streams.all()) {
    for (const c10::Storage& storage : storages) {
      if (storage) c10::cuda::CUDACachingAllocator::recordStream(storage.data_ptr(), side);
    }
    if (outputs.loan() != nullptr) outputs.loan()->lose_track();
  }
  return outputs.build(storages, tensors);
}

}  // namespace cudagraph_ext::detail
