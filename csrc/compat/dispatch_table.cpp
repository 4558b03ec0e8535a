#include "dispatch_table.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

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

/// A handle begins with a pointer to its entry. Torch has no other way to ask.
const c10::impl::OperatorEntry& entry_of(const c10::OperatorHandle& handle) {
  const c10::impl::OperatorEntry* entry = nullptr;
  static_assert(sizeof handle == 2 * sizeof(void*));
  std::memcpy(static_cast<void*>(&entry), &handle, sizeof(void*));
  return *entry;
}

}  // namespace

std::vector<Extent> kernel_entries(const c10::OperatorName& name) {
  std::vector<Extent> extents;
  const auto add = [&](const void* at, size_t bytes) {
    extents.push_back({address(at), address(at) + bytes});
  };
  if (!name.name.starts_with("aten::")) add(&Removals::get().count_of(name), sizeof(uint32_t));
  const auto handle = c10::Dispatcher::singleton().findOp(name);
  if (!handle) return extents;
  using enum c10::DispatchKey;
  for (const c10::DispatchKey key : {CUDA, AutogradCUDA, AutocastCUDA}) {
    if (!handle->hasComputedKernelForDispatchKey(key)) continue;
    // Every kernel begins with its boxed form.
    add(&entry_of(*handle).lookup(c10::DispatchKeySet(key)), sizeof(c10::BoxedKernel));
  }
  return extents;
}

}  // namespace cudagraph_ext::detail
