#include "dispatch_table.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <malloc.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <unordered_map>

#include "../ir/words.h"

namespace cudagraph_ext::detail {
namespace {

/// Counts how often each operator has been undefined, which frees its table.
class Removals : public c10::OpRegistrationListener {
 public:
  static Removals& get() {
    static Removals& instance = *[] {
      auto listener = std::make_unique<Removals>();
      Removals* kept = listener.get();
      kept->registration_.emplace(
          c10::Dispatcher::singleton().addRegistrationListener(std::move(listener)));
      return kept;
    }();
    return instance;
  }

  const uint32_t& count_of(const c10::OperatorName& name) {
    const std::lock_guard lock(mutex_);
    return counts_[name];
  }

  void onOperatorRegistered(const c10::OperatorHandle&) override {}
  void onOperatorDeregistered(const c10::OperatorHandle& op) override {
    const std::lock_guard lock(mutex_);
    if (const auto found = counts_.find(op.operator_name()); found != counts_.end()) {
      ++found->second;
    }
  }

 private:
  std::optional<c10::RegistrationHandleRAII> registration_;
  std::mutex mutex_;
  std::unordered_map<c10::OperatorName, uint32_t> counts_;
};

/// Torch has no other way to the members of a handle or of a boxed kernel.
template <class Pair>
std::array<void*, 2> members_of(const Pair& pair) {
  std::array<void*, 2> members{};
  static_assert(sizeof pair == sizeof members);
  std::memcpy(static_cast<void*>(members.data()), &pair, sizeof members);
  return members;
}

/// Those that a call on the GPU may reach.
std::vector<const c10::BoxedKernel*> gpu_kernels(const c10::OperatorName& name) {
  std::vector<const c10::BoxedKernel*> kernels;
  const auto handle = c10::Dispatcher::singleton().findOp(name);
  if (!handle) return kernels;
  const auto& entry = *static_cast<const c10::impl::OperatorEntry*>(members_of(*handle)[0]);
  using enum c10::DispatchKey;
  for (const c10::DispatchKey key : {CUDA, AutogradCUDA, AutocastCUDA}) {
    if (!handle->hasComputedKernelForDispatchKey(key)) continue;
    // Every kernel begins with its boxed form.
    kernels.push_back(
        reinterpret_cast<const c10::BoxedKernel*>(&entry.lookup(c10::DispatchKeySet(key))));
  }
  return kernels;
}

/// Null for a plain function.
const c10::OperatorKernel* functor_of(const c10::BoxedKernel& kernel) {
  return static_cast<const c10::OperatorKernel*>(members_of(kernel)[0]);
}

/// The members of a kernel's functor, with what its block has to spare.
Extent members_of_functor(const c10::OperatorKernel& functor) {
  void* block = const_cast<void*>(dynamic_cast<const void*>(&functor));
  return {address(&functor + 1), address(block) + malloc_usable_size(block)};
}

void keep_for_good(const c10::BoxedKernel& kernel) {
  static std::mutex mutex;
  static auto& kept = *new std::map<const void*, c10::BoxedKernel>;
  const std::lock_guard lock(mutex);
  kept.try_emplace(functor_of(kernel), kernel);
}

}  // namespace

std::vector<Extent> kernel_entries(const c10::OperatorName& name) {
  std::vector<Extent> extents;
  const auto add = [&](const void* at, size_t bytes) {
    extents.push_back({address(at), address(at) + bytes});
  };
  if (!name.name.starts_with("aten::")) add(&Removals::get().count_of(name), sizeof(uint32_t));
  for (const c10::BoxedKernel* kernel : gpu_kernels(name)) add(kernel, sizeof *kernel);
  return extents;
}

NativeFunction native_kernels(const c10::OperatorName& name) {
  NativeFunction function{.code = {}, .is_operator = true};
  for (const c10::BoxedKernel* kernel : gpu_kernels(name)) {
    function.code.push_back(members_of(*kernel)[1]);
    const c10::OperatorKernel* functor = functor_of(*kernel);
    if (functor == nullptr) continue;
    const std::string_view type = typeid(*functor).name();
    if (has_one_of(type, {"WrapFunctionIntoRuntimeFunctor_IPF", "StableIValueBoxedKernel"})) {
      function.code.push_back(pointer(word_at(members_of_functor(*functor).begin)));
    } else if (!has_one_of(type, {"WrapFunctionIntoFunctor_", "PythonKernelHolder"})) {
      keep_for_good(*kernel);
      function.closures.push_back(members_of_functor(*functor));
    }
  }
  return function;
}

std::vector<uintptr_t> words_of_operator_handles() {
  std::vector<uintptr_t> words;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto handle = c10::Dispatcher::singleton().findOp(name);
    if (handle) std::ranges::transform(members_of(*handle), std::back_inserter(words), address);
  }
  std::ranges::sort(words);
  return words;
}

}  // namespace cudagraph_ext::detail
