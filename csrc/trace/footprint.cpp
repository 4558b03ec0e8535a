#include "footprint.h"

#include <algorithm>

namespace cudagraph_ext::detail {

void Footprint::declare(Extent extent) {
  if (extent.bytes() == 0) return;
  Declared& declared = declared_[extent.begin];
  declared.end = std::max(declared.end, extent.end);
  covered_.assign({extent.begin, extent.end}, true);
}

void Footprint::declare_inputs(at::TensorList inputs) {
  for (const at::Tensor& input : inputs) inputs_.insert(input.storage().unsafeGetStorageImpl());
}

bool Footprint::is_input(const at::Tensor& tensor) const {
  return inputs_.contains(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
}

void Footprint::point_at(uintptr_t address) {
  if (Declared* declared = find_declared(address)) declared->touched.read = true;
}

// A kernel may be given the end of a range.
bool Footprint::covers(uintptr_t address) const {
  return covered_.find(address) != nullptr || covered_.find(address - 1) != nullptr;
}

Footprint::Declared* Footprint::find_declared(uintptr_t address) {
  auto after = declared_.upper_bound(address);
  if (after == declared_.begin() || (--after)->second.end <= address) return nullptr;
  return &after->second;
}

Touched Footprint::touched(Extent declared) const {
  const auto found = declared_.find(declared.begin);
  return found == declared_.end() ? Touched{} : found->second.touched;
}

void Footprint::use(const at::Tensor& tensor, bool writes, const Instruction* user) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (impl.is_wrapped_number() || !(tensor.is_cuda() || tensor.is_cpu())) return;
  const c10::Storage& storage = impl.unsafe_storage();
  const Extent extent = extent_of(impl);
  if (user != nullptr) {
    if (extent.bytes() == 0) return;
    if (Declared* declared = find_declared(extent.begin)) {
      (writes ? declared->touched.written : declared->touched.read) = true;
      wrote_gradient_ |= writes && !is_input(tensor);
      return;
    }
    if (tensor.is_cuda() ? allocations_.find(extent.begin).bytes() > 0
                         : made_on_cpu_.contains(storage.unsafeGetStorageImpl())) {
      return;
    }
  }
  if (!made_.contains(&impl) && from_outside_.insert(&impl).second) {
    outside_.tensors.push_back(
        {WeakTensor(tensor.getIntrusivePtr()), Placement::of(impl), tensor.requires_grad(),
         tensor.is_inference() ? 0 : impl.version_counter().current_version(),
         storage.unsafeGetStorageImpl(), impl.autograd_meta()});
    const uintptr_t begin = address(storage_data(storage));
    covered_.assign({begin, begin + storage.nbytes()}, true);
  }
  const size_t bytes = storage.nbytes();
  const bool small_on_cpu = tensor.is_cpu() && bytes <= kMaxGuardedBytes;
  if (bytes == 0 || (user == nullptr && !small_on_cpu)) return;
  const auto [entry, fresh] =
      storage_index_.emplace(storage.unsafeGetStorageImpl(), outside_.storages.size());
  if (fresh) {
    OutsideStorage guard{storage.getWeakStorageImpl(),
                         storage_data(*entry->first),
                         bytes,
                         tensor.is_cuda(),
                         false,
                         std::nullopt,
                         tensor.sizes().vec(),
                         {}};
    if (small_on_cpu) guard.contents.emplace(static_cast<const char*>(guard.data), bytes);
    if (user != nullptr) guard.user = user->str();
    outside_.storages.push_back(std::move(guard));
  }
  outside_.storages[entry->second].written |= writes;
}

void Footprint::made(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  if (storage_index_.contains(storage.unsafeGetStorageImpl())) {
    if (from_outside_.contains(tensor.unsafeGetTensorImpl())) return;
    made_.emplace(tensor.unsafeGetTensorImpl(), WeakTensor(tensor.getIntrusivePtr()));
  } else if (tensor.is_cpu()) {
    made_on_cpu_.emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
  }
}

bool Footprint::is_made(const at::Tensor& tensor) const {
  return made_.contains(tensor.unsafeGetTensorImpl()) || is_made_on_cpu(tensor.storage());
}

bool Footprint::is_made_on_cpu(const c10::Storage& storage) const {
  return made_on_cpu_.contains(storage.unsafeGetStorageImpl());
}

std::optional<std::vector<OutsideStorage>> Footprint::written() const {
  if (wrote_gradient_) return std::nullopt;
  std::vector<OutsideStorage> found;
  std::ranges::copy_if(outside_.storages, std::back_inserter(found),
                       [](auto& it) { return it.written && (it.on_gpu || !it.storage.expired()); });
  return found;
}

Outside Footprint::outside() const {
  Outside result;
  std::unordered_set<const void*> covered;
  for (const OutsideTensor& guard : outside_.tensors) {
    if (guard.tensor.expired()) continue;
    result.tensors.push_back(guard);
    covered.insert(guard.placement.storage_data);
  }
  for (const OutsideStorage& guard : outside_.storages) {
    if (!guard.on_gpu && guard.storage.expired()) continue;
    result.storages.push_back(guard);
  }
  const auto implied =
      std::ranges::stable_partition(result.storages, [&](const OutsideStorage& guard) {
        return guard.contents || guard.storage.expired() || !covered.contains(guard.data);
      });
  result.checked_storages = implied.begin() - result.storages.begin();
  return result;
}

}  // namespace cudagraph_ext::detail
