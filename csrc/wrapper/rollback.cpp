#include "rollback.h"

#include <ATen/cuda/CUDAGeneratorImpl.h>

#include <algorithm>
#include <unordered_set>

namespace cudagraph_ext::detail {

Rollback::Rollback(at::TensorList inputs, const Observation& seen, const Births& more) {
  std::unordered_set<const void*> written;
  for (const OutsideStorage& guard : seen.written) written.insert(guard.data);
  for (const at::Tensor& tensor : inputs) save(tensor);
  // An extension may write whatever it can reach.
  for (const at::Tensor& tensor : seen.watch->tensors()) {
    save(tensor, seen.foreign ||
                     (tensor.has_storage() && written.contains(storage_data(tensor.storage()))));
  }
  for (const WeakTensor& weak : seen.used) save(at::Tensor(weak.lock()));
  for (const WeakTensor& weak : seen.leaves) {
    const at::Tensor leaf(weak.lock());
    if (!leaf.defined()) continue;
    save(gradients_.emplace_back(leaf, leaf.mutable_grad()).second,
         seen.foreign || seen.exclusive || seen.watch->reads_gradients());
  }
  for (const OutsideStorage& guard : seen.written) save(guard.storage);
  for (const auto& [_, storage] : more) save(storage);
  if (seen.drew || seen.foreign) add(at::cuda::detail::getDefaultCUDAGenerator(seen.device));
  for (const at::Generator& generator : seen.generators) add(generator);
}

void Rollback::save(const at::Tensor& tensor, bool with_values) {
  if (!tensor.defined() || !tensor.is_cuda() || !with_values) return;
  values_.save(tensor);
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  if (counter.enabled()) versions_.emplace_back(counter, counter.current_version());
}

void Rollback::save(const WeakStorage& weak) {
  c10::Storage storage(weak.lock());
  if (!storage || values_.holds_all_of(storage)) return;
  const auto bytes = static_cast<int64_t>(storage.nbytes());
  const Placement all{nullptr, 0, c10::scalarTypeToTypeMeta(at::kByte), {bytes}, {1}};
  save(make_tensor(std::move(storage), all, 0, true));
}

void Rollback::add(const at::Generator& generator) {
  if (std::ranges::none_of(positions_, [&](const auto& it) { return it.first == generator; })) {
    positions_.emplace_back(generator, Position::of(generator));
  }
}

void Rollback::undo() {
  values_.restore();
  for (auto& [counter, version] : versions_) counter.set_version(version);
  for (const auto& [leaf, gradient] : gradients_) leaf.mutable_grad() = gradient;
  for (const auto& [generator, position] : positions_) position.restore(generator);
}

Tensors Rollback::new_gradients() const {
  Tensors found;
  for (const auto& [leaf, before] : gradients_) {
    found.push_back(leaf.mutable_grad().is_same(before) ? at::Tensor() : leaf.mutable_grad());
  }
  return found;
}

}  // namespace cudagraph_ext::detail
