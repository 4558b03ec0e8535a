#include "addresses.h"

#include <cstring>
#include <numeric>

#include "error.h"
#include "kernel.h"
#include "library.h"

namespace cudagraph_ext::detail {
namespace {

struct ParameterQueries {
  DRIVER_FUNCTION(function_parameter, cuFuncGetParamInfo, 12040);
  DRIVER_FUNCTION(kernel_parameter, cuKernelGetParamInfo, 12040);
};

const ParameterQueries& queries() {
  static const ParameterQueries functions;
  return functions;
}

/// A packed struct may hold an address at any multiple of four bytes.
void append_words(const void* data, size_t bytes, std::vector<uintptr_t>& words) {
  for (size_t at = 0; at + sizeof(uintptr_t) <= bytes; at += 4) {
    std::memcpy(&words.emplace_back(), static_cast<const char*>(data) + at, sizeof(uintptr_t));
  }
}

/// The driver keeps a node's arguments right behind the pointers to them, and where the first one
/// lies there can be no further pointer. Under another layout this is never true.
bool has_no_more_than(size_t count, void* const* parameters) {
  return count > 0 && static_cast<const void*>(parameters + count) == parameters[0];
}

/// CUDA has no call that counts parameters. It refuses a query for one too many, but that shows as
/// an error in its log and under compute-sanitizer.
std::vector<size_t> parameter_sizes(const Kernel& kernel) {
  std::vector<size_t> sizes;
  auto* function = static_cast<CUfunction>(kernel.function);
  auto* entry = static_cast<CUkernel>(kernel.entry);
  for (size_t offset = 0, bytes = 0; kernel.parameters != nullptr; sizes.push_back(bytes)) {
    const size_t index = sizes.size();
    if (has_no_more_than(index, kernel.parameters)) break;
    const CUresult result = function != nullptr
                                ? queries().function_parameter(function, index, &offset, &bytes)
                                : queries().kernel_parameter(entry, index, &offset, &bytes);
    if (result != CUDA_SUCCESS) break;
  }
  return sizes;
}

std::vector<uintptr_t> parameter_words(const Kernel& kernel, ParameterSizes& known) {
  std::vector<uintptr_t> words;
  if (kernel.parameters != nullptr) {
    const auto [at, is_new] =
        known.try_emplace(kernel.function != nullptr ? kernel.function : kernel.entry);
    if (is_new) at->second = parameter_sizes(kernel);
    const std::vector<size_t>& sizes = at->second;
    words.reserve(std::reduce(sizes.begin(), sizes.end()) / 4);
    for (size_t i = 0; i < sizes.size(); ++i) append_words(kernel.parameters[i], sizes[i], words);
    return words;
  }
  const void* buffer = nullptr;
  size_t bytes = 0;
  for (void** key = kernel.extra; key != nullptr && *key != nullptr; key += 2) {
    if (reinterpret_cast<uintptr_t>(*key) == CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT) buffer = key[1];
    if (reinterpret_cast<uintptr_t>(*key) == CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT) {
      bytes = *static_cast<const size_t*>(key[1]);
    }
  }
  if (buffer != nullptr) append_words(buffer, bytes, words);
  return words;
}

}  // namespace

std::optional<std::vector<uintptr_t>> addresses_in(cudaGraphNode_t node, ParameterSizes* known) {
  const auto word = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  std::vector<uintptr_t> words;
  const cudaGraphNodeType type = node_type(node);
  if (type == cudaGraphNodeTypeKernel) {
    ParameterSizes none;
    words = parameter_words(describe_kernel(node), known != nullptr ? *known : none);
  } else if (type == cudaGraphNodeTypeMemcpy) {
    cudaMemcpy3DParms copy{};
    check(cudaGraphMemcpyNodeGetParams(node, &copy), "read a memcpy node");
    words = {word(copy.srcPtr.ptr), word(copy.dstPtr.ptr)};
  } else if (type == cudaGraphNodeTypeMemset) {
    cudaMemsetParams fill{};
    check(cudaGraphMemsetNodeGetParams(node, &fill), "read a memset node");
    words = {word(fill.dst)};
  }
  return words.empty() ? std::nullopt : std::optional(std::move(words));
}

std::vector<uintptr_t> pointers_in(cudaGraphNode_t node) {
  std::vector<uintptr_t> words;
  if (node_type(node) != cudaGraphNodeTypeKernel) return addresses_in(node).value_or(words);
  const Kernel kernel = describe_kernel(node);
  const std::vector<size_t> sizes = parameter_sizes(kernel);
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] == sizeof(uintptr_t)) append_words(kernel.parameters[i], sizes[i], words);
  }
  return words;
}

cudaMemoryType memory_type(const void* pointer) {
  cudaPointerAttributes attributes{};
  if (cudaPointerGetAttributes(&attributes, pointer) == cudaSuccess) return attributes.type;
  cudaGetLastError();
  return cudaMemoryTypeUnregistered;
}

}  // namespace cudagraph_ext::detail
