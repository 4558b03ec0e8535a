#include "trial.h"

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>

#include "../compat/norms.h"
#include "../driver/error.h"

namespace cudagraph_ext::detail {
namespace {

/// Eager is run again up to this many times, to see whether it differs from itself.
constexpr int kReruns = 3;
/// If it does, a difference is gross beyond both this share of a tensor's norm and this multiple of
/// eager's own.
constexpr double kGrossShare = 0.02;
constexpr double kGrossMultiple = 4;
/// The graph then has this many replays to differ from itself.
constexpr int kReplays = 16;

/// A kernel that ignores torch's stream is on one of these.
void wait_for_strays() {
  for (cudaStream_t stream : {cudaStreamLegacy, cudaStreamPerThread}) {
    check(cudaStreamSynchronize(stream), "wait for the kernels that missed a capture");
  }
}

}  // namespace

Trial::Trial(Call& call, const Observation& seen, const Births& more)
    : call_(call),
      seen_(seen),
      rollback_(call.inputs, seen, more),
      settings_(seen.extensions.variables) {
  // A stray kernel would not wait for those copies.
  c10::cuda::getCurrentCUDAStream(seen.device).synchronize();
}

void Trial::undo() {
  const c10::cuda::CUDAGuard device(seen_.device);
  wait_for_strays();
  rollback_.undo();
  c10::cuda::getCurrentCUDAStream().synchronize();
}

/// The changes come first, and are undefined where a tensor is as it was saved.
Tensors Trial::outcome(Tensors results) const {
  Tensors all = rollback_.values().changes();
  results.append(rollback_.new_gradients());
  for (const at::Tensor& tensor : results) {
    all.push_back(tensor.defined() ? tensor.detach().clone() : tensor);
  }
  return all;
}

Tensors Trial::eager_outcome() {
  undo();
  call_.run();
  wait_for_strays();
  return outcome(call_.result_tensors(*seen_.watch));
}

bool Trial::agree(const Tensors& one, const Tensors& other, const Tensors* eager_again) const {
  if (one.size() != other.size()) return false;
  const c10::InferenceMode no_autograd;
  const SavedTensors& saved = rollback_.values();
  for (size_t i = 0; i < one.size(); ++i) {
    if (!one[i].defined() && !other[i].defined()) continue;
    const auto value = [&](const Tensors& tensors) {
      return tensors[i].defined() || i >= saved.size() ? tensors[i] : saved.saved(i);
    };
    const at::Tensor a = value(one);
    const at::Tensor b = value(other);
    if (!a.defined() || !b.defined() || a.sizes() != b.sizes() || a.dtype() != b.dtype()) {
      return false;
    }
    if (have_same_bits(a, b)) continue;
    if (eager_again == nullptr) return false;
    const double own = distance(b, value(*eager_again));
    if (distance(a, b) > std::max(kGrossShare * norm_of(b), kGrossMultiple * own)) {
      return false;
    }
  }
  return true;
}

Tensors Trial::replayed_outcome(CapturedCall& captured) {
  undo();
  for (const RngState& rng : captured.recording().rng_states) rollback_.add(rng.generator);
  scratch.poison(c10::cuda::getCurrentCUDAStream());
  try {
    return outcome(captured.run(call_, call_.inputs));
  } catch (const CheckFailed&) {
    return {};
  } catch (const StillOnLoan&) {
    return {};
  }
}

/// Eager may differ from itself through state on the host, such as an extension's own generator,
/// which a graph would freeze. Only what varies on the GPU varies in replays too.
bool Trial::varies(CapturedCall& captured, const Tensors& replayed) {
  bool differs = false;
  for (int i = 0; i < kReplays && !differs; ++i) {
    const Tensors again = replayed_outcome(captured);
    differs = !again.empty() && !agree(again, replayed);
  }
  undo();
  call_.run();
  return differs;
}

bool Trial::passes(CapturedCall& captured) {
  const c10::cuda::CUDAGuard device(seen_.device);
  const Tensors replayed = replayed_outcome(captured);
  const Tensors eager = eager_outcome();
  captured.extension_settings = std::move(settings_);
  if (agree(replayed, eager)) return true;
  for (int i = 0; i < kReruns; ++i) {
    const Tensors again = eager_outcome();
    if (!agree(again, eager)) return agree(replayed, eager, &again) && varies(captured, replayed);
  }
  return false;
}

}  // namespace cudagraph_ext::detail
