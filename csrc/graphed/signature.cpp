#include "signature.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "../trace/extent.h"
#include "inputs.h"

namespace cudagraph_ext::detail {
namespace {

/// Packs small settings into one word.
template <class... Settings>
int64_t pack(Settings... settings) {
  static_assert(sizeof...(settings) <= 15);
  int64_t word = 0;
  ((word = word << 4 | static_cast<int64_t>(settings)), ...);
  return word;
}

}  // namespace

void Signature::add(std::string_view text) {
  add(static_cast<int64_t>(text.size()));
  for (size_t i = 0; i < text.size(); i += sizeof(int64_t)) {
    int64_t word = 0;
    std::memcpy(&word, text.data() + i, std::min(sizeof word, text.size() - i));
    add(word);
  }
}

void Signature::add_tensors(at::TensorList tensors) {
  const auto aliases = find_aliases(tensors);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const c10::TensorImpl& tensor = *tensors[i].unsafeGetTensorImpl();
    add(static_cast<int64_t>(tensor.key_set().raw_repr()));
    add(static_cast<int64_t>(tensors[i].scalar_type()) << 32 | tensor.dim() << 16 |
        static_cast<uint8_t>(tensor.device().index()) << 8 |
        pack(tensor.requires_grad(), tensor.requires_grad() && tensors[i].is_leaf()));
    for (const int64_t size : tensor.sizes()) add_quantity(size);
    for (const int64_t stride : tensor.strides()) add_quantity(stride);
    // Libraries choose kernels by alignment. A CPU tensor's address decides nothing.
    const uintptr_t begin = tensor.is_cuda() ? aliases[i].extent.begin : 0;
    add_quantity(std::countr_zero(begin | kAlignment));
    if (tensors.size() == 1) continue;
    add_quantity(static_cast<int64_t>(aliases[i].leader) << 32 | aliases[i].twin);
    add_quantity(
        static_cast<int64_t>(aliases[i].extent.begin - aliases[aliases[i].leader].extent.begin));
  }
}

void Signature::add_modes() {
  at::Context& flags = at::globalContext();
  const bool autocast = at::autocast::is_autocast_enabled(at::kCUDA);
  add(pack(c10::GradMode::is_enabled(), c10::InferenceMode::is_enabled(), autocast,
           autocast && at::autocast::is_autocast_cache_enabled(), flags.userEnabledCuDNN(),
           flags.benchmarkCuDNN(), flags.deterministicCuDNN(), flags.deterministicAlgorithms(),
           flags.deterministicFillUninitializedMemory(), flags.userEnabledFlashSDP(),
           flags.userEnabledFA3SDP(), flags.userEnabledMemEfficientSDP(),
           flags.userEnabledMathSDP(), flags.userEnabledCuDNNSDP(),
           flags.allowFP16BF16ReductionMathSDP()));
  const auto precision = [&](at::Float32Op op) {
    return flags.float32Precision(at::Float32Backend::CUDA, op);
  };
  const auto attention = flags.sDPPriorityOrder();
  add(pack(precision(at::Float32Op::MATMUL), precision(at::Float32Op::CONV),
           precision(at::Float32Op::RNN), flags.allowFP16ReductionCuBLAS(),
           flags.allowBF16ReductionCuBLAS(), flags.allowFP16AccumulationCuBLAS(),
           flags.blasPreferredBackend(), flags.linalgPreferredBackend(), attention[0], attention[1],
           attention[2], attention[3]));
  add(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()) << 8 |
      (autocast ? static_cast<int64_t>(at::autocast::get_autocast_dtype(at::kCUDA)) : 0));
}

}  // namespace cudagraph_ext::detail
