#include "evacuation.h"

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <unordered_map>

#include "../../compat/tensors.h"
#include "../../driver/copy.h"

namespace cudagraph_ext::detail {

bool evacuate(Pool& pool, std::span<const uintptr_t> blocks, const Births& births) {
  std::unordered_map<uintptr_t, c10::Storage> owners;
  for (const auto& [_, weak] : births) {
    if (const c10::Storage storage(weak.lock()); storage) {
      owners[address(storage_data(storage))] = storage;
    }
  }
  if (!std::ranges::all_of(blocks, [&](uintptr_t it) { return owners.contains(it); })) return false;
  const c10::cuda::CUDAGuard device(pool.device());
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  try {
    const auto turn = pool.take_turn(stream);
    for (const uintptr_t block : blocks) {
      const c10::Storage& owner = owners[block];
      at::DataPtr fresh = c10::cuda::CUDACachingAllocator::get()->allocate(owner.nbytes());
      check(copy_on(stream, {pointer(block), fresh.get(), owner.nbytes()}), "move a tensor");
      owner.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks() = std::move(fresh);
    }
  } catch (const std::exception&) {
    return false;
  }
  return true;
}

}  // namespace cudagraph_ext::detail
