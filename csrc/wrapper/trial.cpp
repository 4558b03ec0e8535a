#include "trial.h"

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>

#include "../driver/kernel.h"

namespace cudagraph_ext::detail {
namespace {

/// Eager is run again up to this many times, to see whether it differs from itself.
constexpr int kReruns = 3;
/// If it does, a difference is gross beyond both this share of a tensor's norm and this multiple of
/// eager's own.
constexpr double kGrossShare = 0.02;
constexpr double kGrossMultiple = 4;

at::Tensor as_numbers(const at::Tensor& tensor) {
  return tensor.to(at::kCUDA, tensor.is_complex() ? at::kComplexFloat : at::kFloat)
      .nan_to_num(0, 0, 0);
}

/// A kernel that ignores torch's stream is on one of these.
void wait_for_strays() {
  for (cudaStream_t stream : {cudaStreamLegacy, cudaStreamPerThread}) {
    check(cudaStreamSynchronize(stream), "wait for the kernels that missed a capture");
  }
}

}  // namespace

double norm_of(const at::Tensor& tensor) {
  return as_numbers(tensor).abs().norm(2, at::kDouble).item<double>();
}

double distance(const at::Tensor& one, const at::Tensor& other) {
  return norm_of(as_numbers(one).sub(as_numbers(other)));
}

Trial::Trial(Call& call, const Observation& seen, const Births& more)
    : call_(call), seen_(seen), rollback_(call.inputs, seen, more) {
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

bool Trial::passes(CapturedCall& captured) {
  const c10::cuda::CUDAGuard device(seen_.device);
  undo();
  for (const RngState& rng : captured.recording().rng_states) rollback_.add(rng.generator);
  scratch.poison(c10::cuda::getCurrentCUDAStream());
  Tensors replayed;
  try {
    replayed = outcome(captured.run(call_, call_.inputs));
  } catch (const CheckFailed&) {  // No outcome agrees with an empty one.
  }
  const Tensors eager = eager_outcome();
  if (agree(replayed, eager)) return true;
  for (int i = 0; i < kReruns; ++i) {
    const Tensors again = eager_outcome();
    if (!agree(again, eager)) return agree(replayed, eager, &again);
  }
  return false;
}

bool uses_unknown_memory(Tracer& tracer, bool only_if_seen_launched) {
  std::unordered_set<uintptr_t> asked;
  return std::ranges::any_of(tracer.trace().pointers, [&](const KernelPointer& it) {
    return (it.seen_launched || !only_if_seen_launched) && asked.insert(it.address).second &&
           tracer.allocations().find_latest(it.address).bytes() == 0 &&
           tracer.allocations().find_latest(it.address - 1).bytes() == 0 &&
           !tracer.footprint().covers(it.address) &&
           memory_type(pointer(it.address)) != cudaMemoryTypeUnregistered;
  });
}

bool is_opaque(const Recording& recording) {
  size_t understood = 0;
  for (const Instruction& record : recording.program.instructions) {
    if (record.understood) understood += record.node_count();
  }
  return understood != recording.nodes.size();
}

}  // namespace cudagraph_ext::detail
