#include "program.h"

#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <unordered_set>

#include "../graph/capture_turn.h"
#include "../trace/torch_compat.h"

namespace cudagraph_ext::detail {
namespace {

/// A launch of more nodes than this takes long enough to let other threads have the interpreter.
constexpr size_t kLongLaunch = 32;

void mark_spent(at::TensorList outputs, const std::vector<size_t>& spent) {
  const auto node = compat::make_node<torch::autograd::Error>(
      "Trying to backward through the graph a second time: the wrapped call has run this backward "
      "pass already, and its saved tensors have been freed.");
  for (const size_t index : spent) torch::autograd::set_history(outputs[index], node);
}

}  // namespace

// The pool's memory can go back to the device only if no block of it is held when the graph goes.
Program::~Program() {
  backup_storage.clear();
  [[maybe_unused]] const Outputs dropped = std::move(outputs);
}

void Program::learn_versions(const Recording& recording) {
  std::unordered_set<const void*> bumped;
  for (const OutsideTensor& guard : recording.outside.tensors) {
    if (guard.tensor.expired()) continue;
    const uint32_t bumps = version_of(*guard.tensor._unsafe_get_target()) - guard.version;
    if (bumps == 0 || !bumped.insert(guard.placement.storage_data).second) continue;
    set_version(*guard.tensor._unsafe_get_target(), guard.version);
    version_bumps_.emplace_back(guard.tensor, bumps);
  }
}

void Program::learn_writes(const Recording& recording) {
  const auto& storages = recording.outside.storages;
  if (std::ranges::none_of(storages, &OutsideStorage::written) &&
      std::ranges::none_of(inputs.spans(), &Inputs::Span::written)) {
    return;
  }
  for (const OutsideStorage& guard : storages)
    outside_written_.emplace_back(guard.data, guard.written);
  std::ranges::sort(outside_written_);
}

bool Program::entangled(at::TensorList tensors) const {
  if (outside_written_.empty()) return false;
  return std::ranges::any_of(inputs.spans(), [&](const Inputs::Span& span) {
    const void* data = storage_data(tensors[span.leader].storage());
    const auto found = std::ranges::lower_bound(outside_written_, std::pair(data, false));
    return found != outside_written_.end() && found->first == data &&
           (found->second || span.written);
  });
}

bool Program::alive() const {
  return graph->captured() && !recording().pool->retired() && recording().outside.holds();
}

Match Program::check(at::TensorList tensors) const {
  if (!alive() || (rnn_dropout && rnn_dropout_needs_reseeding(recording().pool->device()))) {
    return Match::Gone;
  }
  return gradients.hold() && !entangled(tensors) ? Match::Holds : Match::Differs;
}

Tensors Program::run(Call& call, at::TensorList tensors, std::vector<Position>* positions) {
  Pool& pool = *recording().pool;
  const c10::cuda::CUDAGuard device(pool.device());
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream(pool.device());
  gradients.before_launch(outputs);
  // Whoever holds a gradient before the first launch took it from the capture, and awaits its
  // values.
  if (outputs.lends() && std::exchange(launched_, true)) outputs.reclaim(pool, stream);

  Copies gather(backups.begin(), backups.end());
  Copies scatter;
  inputs.gather(tensors, gather);
  inputs.scatter(tensors, scatter);
  const Outputs::Storages storages = outputs.allocate(scatter);
  const size_t first_draw = gather.size();
  const auto launch = [&] { Engine::launch(*graph, gather, scatter, stream); };
  // A launch may wait for a generator that a capture holds, and that capture for the interpreter.
  if (Engine::size(*graph) > kLongLaunch || !recording().draws.empty() || CaptureTurn::is_taken()) {
    call.unlocked(launch);
  } else {
    launch();
  }

  // From here on the host works while the GPU does.
  for (size_t i = first_draw; positions != nullptr && i < gather.size(); i += 2) {
    positions->push_back({gather[i].value, gather[i + 1].value});
  }
  inputs.bump_versions(tensors);
  for (const auto& [tensor, bumps] : version_bumps_) {
    set_version(*tensor._unsafe_get_target(), version_of(*tensor._unsafe_get_target()) + bumps);
  }
  Tensors built = outputs.build(storages, tensors);
  gradients.after_launch(built);
  built.resize(result_count);
  if (!spent.empty()) mark_spent(built, spent);
  return built;
}

}  // namespace cudagraph_ext::detail
