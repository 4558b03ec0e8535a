#include "constants.h"

#include <c10/cuda/CUDACachingAllocator.h>

#include <utility>

#include "../compat/tensors.h"
#include "../driver/copy.h"
#include "../driver/error.h"

namespace cudagraph_ext::detail {
namespace {

const at::Tensor& target_of(const RunningOperator& op) {
  return arguments_of(op.facts, op.event)[0].toTensor();
}

at::DataPtr& data_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
}

}  // namespace

Constants::Detour::Detour(const RunningOperator& op, c10::cuda::CUDAStream side)
    : event(&op.event),
      stream(side),
      target(target_of(op).storage()),
      extent(extent_of(*target_of(op).unsafeGetTensorImpl())),
      block(allocate_storage(extent.bytes())) {
  const uintptr_t offset = extent.begin - address(storage_data(target));
  own_data = std::exchange(
      data_of(target), at::DataPtr(pointer(address(storage_data(block)) - offset), side.device()));
}

Constants::Detour::~Detour() { data_of(target) = std::move(own_data); }

void Constants::before(const RunningOperator& op) {
  if (!op.uploads_constant) return;
  const c10::DeviceIndex device = target_of(op).device().index();
  if (!side_) side_.emplace(device, 0);
  detour_.emplace(op, c10::cuda::getStreamFromExternal(side_->get(), device));
}

void Constants::after(const RunningOperator& op) {
  if (!detour_ || detour_->event != &op.event) return;
  const Copy copy{storage_data(detour_->block), pointer(detour_->extent.begin),
                  detour_->extent.bytes()};
  const cudaError_t uploaded = cudaStreamSynchronize(detour_->stream.current_stream());
  allocations_.forget(address(copy.from));
  blocks_->push_back(detour_->block);
  detour_.reset();
  check(uploaded, "upload a constant");
  check(copy_on(c10::cuda::getCurrentCUDAStream(), copy), "copy a constant");
}

}  // namespace cudagraph_ext::detail
