#include "fft_plans.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/library.h>

#include <atomic>
#include <utility>

namespace cudagraph_ext::detail {
namespace {

std::atomic<uint64_t> losses = 0;

void redispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::DispatchKeySet after(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & after, stack);
}

void on_cache_change(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
  ++losses;
  redispatch(op, keys, stack);
}

/// A transform makes at most one plan for each dimension, and a full cache drops one for each.
void on_transform(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  if (keys.has(c10::DispatchKey::CUDA)) {
    const c10::DeviceIndex device = arguments[0].toTensor().get_device();
    const auto held = static_cast<size_t>(at::detail::getCUDAHooks().cuFFTGetPlanCacheSize(device));
    if (!fft_cache_holds(device, held + arguments[1].toListRef().size())) ++losses;
  }
  redispatch(op, keys, stack);
}

}  // namespace

uint64_t fft_plan_losses() { return losses.load(std::memory_order_relaxed); }

bool fft_cache_holds(c10::DeviceIndex device, size_t plans) {
  return std::cmp_less_equal(plans, at::detail::getCUDAHooks().cuFFTGetPlanCacheMaxSize(device));
}

// Every call of an operator passes this key, where these have no kernel of torch's.
TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  for (const char* name : {"_cufft_clear_plan_cache", "_cufft_set_plan_cache_max_size"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<on_cache_change>());
  }
  for (const char* name :
       {"_fft_r2c", "_fft_c2r", "_fft_c2c", "_fft_r2c.out", "_fft_c2r.out", "_fft_c2c.out"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<on_transform>());
  }
}

}  // namespace cudagraph_ext::detail
