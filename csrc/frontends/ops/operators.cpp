// torch.ops.cudagraph_ext: graphs and wrappers, addressed by name.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/ObservedOperators.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "../../capture/capture.h"
#include "../../driver/streams.h"
#include "../../graph/manual_capture.h"
#include "../../graph/registry.h"
#include "../../graph/spelling.h"
#include "../../graph/static_tensors.h"
#include "../../graph/wrapper_rules.h"
#include "../../trace/regions.h"

namespace cudagraph_ext::detail {
namespace {

using Text = std::optional<std::string>;
using TensorVector = std::vector<at::Tensor>;

void capture_begin(const std::string& name, const std::string& mode_name) {
  const auto mode = parse_enum<CaptureMode>("mode", mode_name);
  std::shared_ptr<Graph> graph = Registry::find(name);
  const bool is_new = graph == nullptr;
  if (is_new) graph = Registry::add(name, Registry::Naming::Owned, {.capture_mode = mode});
  try {
    ManualCapture::of(*graph).begin(graph, std::nullopt, mode);
  } catch (...) {
    if (is_new) Registry::disown(name);
    throw;
  }
}

/// Aliases keep the captured addresses, whatever becomes of the caller's tensors.
TensorVector checked_static(const Graph& graph, const std::string& role, TensorVector tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].device() != graph.device()) {
      throw std::invalid_argument("graph " + in_quotes(graph.name()) + ": " + role + " " +
                                  std::to_string(i) + " must be on " + graph.device().str() +
                                  "; found " + tensors[i].device().str());
    }
    tensors[i] = tensors[i].detach();
  }
  return tensors;
}

void capture_end(const std::string& name, std::optional<TensorVector> inputs,
                 std::optional<TensorVector> outputs) {
  const std::shared_ptr<Graph> graph = Registry::get(name);
  auto static_tensors = inputs || outputs ? std::make_shared<StaticTensors>() : nullptr;
  try {
    if (inputs) static_tensors->inputs = checked_static(*graph, "input", std::move(*inputs));
    if (outputs) static_tensors->outputs = checked_static(*graph, "output", std::move(*outputs));
  } catch (...) {
    graph->capture_abandon();
    throw;
  }
  ManualCapture::of(*graph).end(std::move(static_tensors));
}

void region_begin(std::string region) { begin_region(std::move(region)); }
void region_end() { end_region(); }
void replay(const std::string& name) { Registry::get(name)->replay(); }

std::string describe(const at::Tensor& tensor) {
  return c10::str("shape ", tensor.sizes(), ", dtype ",
                  c10::getDtypeNames(tensor.scalar_type()).first, " and device ", tensor.device());
}

void check_inputs(const std::string& name, const TensorVector& captured,
                  const TensorVector& given) {
  const auto refuse = [&](const auto&... words) {
    throw std::invalid_argument(c10::str("graph ", in_quotes(name), ": ", words...));
  };
  if (given.size() != captured.size()) {
    refuse("expected ", captured.size(), " inputs; found ", given.size());
  }
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[i].sizes() != captured[i].sizes() || given[i].dtype() != captured[i].dtype() ||
        given[i].device() != captured[i].device()) {
      refuse("input ", i, " was captured with ", describe(captured[i]), "; found ",
             describe(given[i]), ". Convert it, or capture another graph.");
    }
  }
}

void copy_in(const TensorVector& captured, TensorVector given) {
  // One that lies in another's place would be overwritten before it is read.
  for (size_t i = 0; i < given.size(); ++i) {
    const auto shares = [&](const at::Tensor& it) { return it.is_alias_of(given[i]); };
    if (!given[i].is_set_to(captured[i]) && std::ranges::any_of(captured, shares)) {
      given[i] = given[i].clone();
    }
  }
  for (size_t i = 0; i < given.size(); ++i) {
    std::optional<c10::InferenceMode> inference;
    if (captured[i].is_inference()) inference.emplace();
    captured[i].copy_(given[i]);
  }
}

TensorVector run(const std::string& name, TensorVector inputs) {
  const std::shared_ptr<Graph> graph = Registry::get(name);
  const std::shared_ptr<const Catalog> catalog = catalog_of(*graph);
  const std::shared_ptr<StaticTensors>& static_tensors = catalog->static_tensors();
  if (!static_tensors) {
    throw GraphError(
        "graph " + in_quotes(name) +
        ": run needs its inputs and outputs. Pass them to capture_end, or use replay.");
  }
  check_inputs(name, static_tensors->inputs, inputs);
  const c10::NoGradGuard no_grad;
  const c10::cuda::CUDAGuard guard(graph->device());
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  if (is_capturing(stream)) {
    throw CaptureError("graph " + in_quotes(name) + ": cannot run inside a capture");
  }
  const std::shared_ptr<Pool> pool = catalog->graph().pool();

  const std::lock_guard lock(static_tensors->mutex);
  // The last run may still be reading the inputs on another stream.
  pool->take_turn(stream);
  copy_in(static_tensors->inputs, std::move(inputs));
  graph->replay();
  TensorVector outputs;
  outputs.reserve(static_tensors->outputs.size());
  for (const at::Tensor& output : static_tensors->outputs) outputs.push_back(output.clone());
  pool->take_turn(stream);
  return outputs;
}

NodeFilter filter_of(const Text& op, const Text& module, const Text& region, const Text& kernel) {
  return {.op = op, .module = module, .region = region, .kernel = kernel};
}

int64_t set_enabled(const std::string& name, bool enabled, const Text& op, const Text& module,
                    const Text& region, const Text& kernel) {
  NodeFilter filter = filter_of(op, module, region, kernel);
  if (const auto rules = WrapperRules::find(name)) {
    return static_cast<int64_t>(
        rules->set_enabled(Selector::make(std::move(filter)), enabled, false, nullptr));
  }
  const NodeSelection nodes = Registry::get(name)->nodes(std::move(filter));
  nodes.set_enabled(enabled);
  return static_cast<int64_t>(nodes.size());
}

c10::List<bool> enabled(const std::string& name, const Text& op, const Text& module,
                        const Text& region, const Text& kernel) {
  const auto rules = WrapperRules::find(name);
  c10::List<bool> states;
  for (const auto& graph : rules ? rules->graphs() : std::vector{Registry::get(name)}) {
    for (const Node& node : graph->nodes(filter_of(op, module, region, kernel))) {
      states.push_back(node.enabled());
    }
  }
  return states;
}

KernelNodeAttribute cluster_dimension(c10::IntArrayRef size) {
  if (size.size() != 3) {
    throw std::invalid_argument(c10::str("a cluster dimension has three numbers; found ", size));
  }
  return KernelNodeAttribute::cluster_dimension(size[0], size[1], size[2]);
}

KernelNodeAttribute scheduling_policy(const std::string& name) {
  return KernelNodeAttribute::cluster_scheduling_policy(
      parse_enum<ClusterSchedulingPolicy>("policy", name));
}

template <class Value, KernelNodeAttribute (*make)(Value)>
int64_t set(const std::string& name, Value value, const Text& op, const Text& module,
            const Text& region, const Text& kernel) {
  const KernelNodeAttribute attribute = make(value);
  NodeFilter filter = filter_of(op, module, region, kernel);
  const auto rules = WrapperRules::find(name);
  return static_cast<int64_t>(
      rules ? rules->set_attribute({Selector::make(std::move(filter)), attribute}, nullptr)
            : Registry::get(name)->nodes(std::move(filter)).set_attribute(attribute));
}

bool optimize(const std::string& name, bool fuse) { return Registry::get(name)->optimize(fuse); }

void clone(const std::string& name, const std::string& new_name) {
  Registry::add_clone(new_name, Registry::Naming::Owned, *Registry::get(name));
}

c10::Dict<std::string, double> statistics(const std::string& name) {
  c10::Dict<std::string, double> fields;
  for (const auto& [field, value] : Registry::get(name)->statistics().numbers()) {
    fields.insert(field, value);
  }
  return fields;
}

void debug_dot_print(const std::string& name, const std::string& path, int64_t flags) {
  const DebugPrintOptions options = DebugPrintOptions::from_flags(flags);
  Registry::get(name)->debug_dot_print(path, options);
}

void release(const std::string& name) {
  Registry::get(name)->reset();
  Registry::disown(name);
}

template <class Function>
void define(torch::Library& library, const std::string& name, const std::string& signature,
            Function* function) {
  // A trace must not see the operators that begin and end it, nor take them for the user's work.
  c10::ObservedOperators::getUnobservedOperatorList().insert("cudagraph_ext::" + name);
  // TorchScript would otherwise drop or reorder a call, since no argument shows its effect.
  library.def(torch::schema((name + signature).c_str(), c10::AliasAnalysisKind::CONSERVATIVE));
  library.impl(name.c_str(), c10::DispatchKey::CompositeExplicitAutograd, function);
  library.impl(name.c_str(), c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cudagraph_ext, library) {
  const std::string filters =
      "*, str? op=None, str? module=None, str? region=None, str? kernel=None";
  const auto change = [&](const char* value) {
    return "(str name, " + std::string(value) + ", " + filters + ") -> int";
  };
  define(library, "capture_begin", "(str name, str mode=\"thread_local\") -> ()", capture_begin);
  define(library, "capture_end", "(str name, Tensor[]? inputs=None, Tensor[]? outputs=None) -> ()",
         capture_end);
  define(library, "region_begin", "(str region) -> ()", region_begin);
  define(library, "region_end", "() -> ()", region_end);
  define(library, "replay", "(str name) -> ()", replay);
  define(library, "run", "(str name, Tensor[] inputs) -> Tensor[]", run);
  define(library, "set_enabled", change("bool enabled"), set_enabled);
  define(library, "enabled", "(str name, " + filters + ") -> bool[]", enabled);
  define(library, "set_priority", change("int priority"),
         set<int64_t, KernelNodeAttribute::priority>);
  define(library, "set_cluster_dimension", change("int[3] dimension"),
         set<c10::IntArrayRef, cluster_dimension>);
  define(library, "set_cluster_scheduling_policy", change("str policy"),
         set<const std::string&, scheduling_policy>);
  define(library, "set_cooperative", change("bool enabled"),
         set<bool, KernelNodeAttribute::cooperative>);
  define(library, "optimize", "(str name, bool fuse=False) -> bool", optimize);
  define(library, "clone", "(str name, str new_name) -> ()", clone);
  define(library, "statistics", "(str name) -> Dict(str, float)", statistics);
  define(library, "debug_dot_print", "(str name, str path, int flags=0) -> ()", debug_dot_print);
  define(library, "release", "(str name) -> ()", release);
}

}  // namespace cudagraph_ext::detail
