#include "scratch.h"

#include <algorithm>

#include "../driver/error.h"

namespace cudagraph_ext::detail {
namespace {

/// In every floating type this makes a small number, which as an index is 0 or 1.
constexpr int kPoisonByte = 0x3C;

}  // namespace

void Scratch::after(const RunningOperator& op) {
  if (!op.is_outermost && !op.facts.only_allocates) return;
  for (const c10::IValue& value : results_of(op.facts, op.event)) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!tensor.is_cuda() || !is_plain(*tensor.unsafeGetTensorImpl())) return;
      const uintptr_t begin = address(storage_data(tensor.storage()));
      const auto allocates = [&](const Access& access) {
        return access.use == Use::Allocate && access.begin == begin;
      };
      if (!op.facts.only_allocates && std::ranges::none_of(op.outermost.accesses, allocates)) {
        return;
      }
      const Block& block =
          blocks_.emplace_back(Block{{begin, begin + tensor.storage().nbytes()},
                                     tensor.is_floating_point() || tensor.is_complex()});
      if (block.floating || block.extent.bytes() == 0) return;
      check(cudaMemsetAsync(pointer(begin), 0, block.extent.bytes(), cudaStreamLegacy),
            "clear graph memory");
    });
  }
}

// A block that is used again holds its first tensor's values by then, so the first comes last.
void Scratch::poison(cudaStream_t stream) const {
  for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) {
    if (block->extent.bytes() == 0) continue;
    check(cudaMemsetAsync(pointer(block->extent.begin), block->floating ? kPoisonByte : 0,
                          block->extent.bytes(), stream),
          "fill graph memory");
  }
}

}  // namespace cudagraph_ext::detail
