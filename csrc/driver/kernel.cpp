#include "kernel.h"

#include <cxxabi.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <system_error>
#include <tuple>

#include "error.h"
#include "library.h"

namespace cudagraph_ext::detail {
namespace {

struct Driver {
  DRIVER_FUNCTION(error_string, cuGetErrorString, 6000);
  DRIVER_FUNCTION(function_name, cuFuncGetName, 12030);
  DRIVER_FUNCTION(kernel_name, cuKernelGetName, 12030);
  DRIVER_FUNCTION(type, cuGraphNodeGetType, 10000);
  DRIVER_FUNCTION(kernel_params, cuGraphKernelNodeGetParams, 12000);
  DRIVER_FUNCTION(get_attribute, cuGraphKernelNodeGetAttribute, 11000);
  DRIVER_FUNCTION(set_attribute, cuGraphKernelNodeSetAttribute, 11000);
  DRIVER_FUNCTION(dependencies, cuGraphNodeGetDependencies, 12030);
  DRIVER_FUNCTION(load_module, cuModuleLoadData, 2000);
  DRIVER_FUNCTION(module_function, cuModuleGetFunction, 2000);
  DRIVER_FUNCTION(add_kernel, cuGraphAddKernelNode, 12000);
  DRIVER_FUNCTION(print_dot, cuGraphDebugDotPrint, 11030);
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

const char* error_text(CUresult result) {
  const char* text = nullptr;
  driver().error_string(result, &text);
  return text != nullptr ? text : "unknown error";
}

void check_driver(CUresult result, const char* action) {
  if (result != CUDA_SUCCESS) {
    throw GraphError(std::string("cannot ") + action + ": " + error_text(result));
  }
}

/// Going through the runtime also gives a new thread the context that the driver expects.
void require_kernel(cudaGraphNode_t node) {
  const cudaGraphNodeType type = node_type(node);
  if (type != cudaGraphNodeTypeKernel) {
    throw GraphError(std::string("expected a kernel node, and found a ") + kind_name(type));
  }
}

}  // namespace

void* load_function(const std::string& cubin, const std::string& name) {
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  check_driver(driver().load_module(&module, cubin.data()), "load a generated kernel");
  check_driver(driver().module_function(&function, module, name.c_str()),
               "find a generated kernel");
  return function;
}

cudaGraphNode_t add_kernel_node(cudaGraph_t graph, const Kernel& kernel,
                                std::span<uint64_t> arguments) {
  std::vector<void*> pointers;
  for (uint64_t& argument : arguments) pointers.push_back(&argument);
  CUDA_KERNEL_NODE_PARAMS parameters{};
  parameters.func = static_cast<CUfunction>(kernel.function);
  std::tie(parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ) =
      std::tuple_cat(kernel.grid);
  std::tie(parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ) =
      std::tuple_cat(kernel.block);
  parameters.sharedMemBytes = kernel.shared_memory;
  parameters.kernelParams = pointers.data();
  cudaGraphNode_t node = nullptr;
  check_driver(driver().add_kernel(&node, graph, nullptr, 0, &parameters),
               "add a generated kernel");
  return node;
}

std::string Kernel::name() const {
  const char* symbol = nullptr;
  if (function == nullptr ||
      driver().function_name(&symbol, static_cast<CUfunction>(function)) != CUDA_SUCCESS) {
    // A launch may pass a CUkernel in a CUfunction's place.
    auto* kernel = static_cast<CUkernel>(entry != nullptr ? entry : function);
    check_driver(driver().kernel_name(&symbol, kernel), "read a kernel's name");
  }
  // A plain name such as "f" would be demangled as a type.
  if (!std::string_view(symbol).starts_with("_Z")) return symbol;
  const std::unique_ptr<char, void (*)(void*)> demangled(
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
  return demangled ? demangled.get() : symbol;
}

Kernel describe_kernel(cudaGraphNode_t node) {
  require_kernel(node);
  CUDA_KERNEL_NODE_PARAMS_v2 params{};
  check_driver(driver().kernel_params(node, &params), "read a kernel node");
  return {.grid = {params.gridDimX, params.gridDimY, params.gridDimZ},
          .block = {params.blockDimX, params.blockDimY, params.blockDimZ},
          .shared_memory = params.sharedMemBytes,
          .function = params.func,
          .entry = params.kern,
          .parameters = params.kernelParams,
          .extra = params.extra};
}

cudaGraphNodeType node_type(cudaGraphNode_t node) {
  cudaGraphNodeType type = cudaGraphNodeTypeEmpty;
  if (cudaGraphNodeGetType(node, &type) == cudaSuccess) return type;
  cudaGetLastError();
  // The runtime has no name for some of the driver's types. Their numbers agree.
  CUgraphNodeType driver_type = CU_GRAPH_NODE_TYPE_EMPTY;
  check_driver(driver().type(node, &driver_type), "read a node's type");
  return static_cast<cudaGraphNodeType>(driver_type);
}

const char* kind_name(cudaGraphNodeType type) {
  static constexpr std::array kNames = {
      "kernel",       "memcpy",       "memset",           "host",           "graph",     "empty",
      "wait_event",   "event_record", "ext_semas_signal", "ext_semas_wait", "mem_alloc", "mem_free",
      "batch_mem_op", "conditional"};
  return static_cast<size_t>(type) < kNames.size() ? kNames[type] : "unknown";
}

std::vector<cudaGraphNode_t> dependencies_of(cudaGraphNode_t node,
                                             std::vector<cudaGraphEdgeData>* edge_data) {
  const auto get = driver().dependencies;
  size_t count = 0;
  check_driver(get(node, nullptr, nullptr, &count), "count a node's dependencies");
  std::vector<cudaGraphNode_t> nodes(count);
  std::vector<CUgraphEdgeData> data(count);
  if (count > 0) {
    check_driver(get(node, nodes.data(), data.data(), &count), "read a node's dependencies");
  }
  if (edge_data != nullptr) {
    edge_data->resize(count);
    std::ranges::transform(data, edge_data->begin(), [](const CUgraphEdgeData& edge) {
      return std::bit_cast<cudaGraphEdgeData>(edge);
    });
  }
  return nodes;
}

AttributeWords get_attribute(cudaGraphNode_t node, cudaLaunchAttributeID id) {
  require_kernel(node);
  CUlaunchAttributeValue value{};
  check_driver(driver().get_attribute(node, static_cast<CUlaunchAttributeID>(id), &value),
               "read a kernel node's attribute");
  switch (id) {
    case cudaLaunchAttributeClusterDimension:
      return {static_cast<int32_t>(value.clusterDim.x), static_cast<int32_t>(value.clusterDim.y),
              static_cast<int32_t>(value.clusterDim.z)};
    case cudaLaunchAttributeClusterSchedulingPolicyPreference:
      return {static_cast<int32_t>(value.clusterSchedulingPolicyPreference), 0, 0};
    case cudaLaunchAttributeCooperative:
      return {value.cooperative != 0 ? 1 : 0, 0, 0};
    default:
      return {value.priority, 0, 0};
  }
}

const char* try_set_attribute(cudaGraphNode_t node, cudaLaunchAttributeID id,
                              const AttributeWords& words) {
  CUlaunchAttributeValue value{};
  switch (id) {
    case cudaLaunchAttributeClusterDimension:
      value.clusterDim.x = words[0];
      value.clusterDim.y = words[1];
      value.clusterDim.z = words[2];
      break;
    case cudaLaunchAttributeClusterSchedulingPolicyPreference:
      value.clusterSchedulingPolicyPreference = static_cast<CUclusterSchedulingPolicy>(words[0]);
      break;
    case cudaLaunchAttributeCooperative:
      value.cooperative = words[0];
      break;
    default:
      value.priority = words[0];
  }
  const CUresult result =
      driver().set_attribute(node, static_cast<CUlaunchAttributeID>(id), &value);
  return result == CUDA_SUCCESS ? nullptr : error_text(result);
}

void print_dot(cudaGraph_t graph, const std::string& path, unsigned flags) {
  if (path.find('\0') != std::string::npos) {
    throw std::invalid_argument("a path cannot hold a null character");
  }
  // The driver would say no more than "OS call failed".
  if (!std::ofstream(path, std::ios::app)) {
    const std::string cause = std::generic_category().message(errno);
    throw GraphError("cannot write '" + path + "': " + cause);
  }
  check_driver(driver().print_dot(graph, path.c_str(), flags), "write the DOT dump");
}

}  // namespace cudagraph_ext::detail
