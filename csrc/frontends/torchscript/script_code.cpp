#include "script_code.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <algorithm>
#include <string_view>
#include <thread>
#include <unordered_map>
#include <vector>

namespace cudagraph_ext::detail {
namespace {

namespace jit = torch::jit;
namespace prim = c10::prim;

const jit::Graph& graph_of(const jit::Function& function) {
  return *jit::toGraphFunction(function).graph();
}

std::string joined(const std::string& parent, const std::string& child) {
  return parent.empty() || child.empty() ? parent + child : parent + "." + child;
}

/// A loaded module's ranges lie in the saved code, which remembers the lines that it came from.
std::string location_of(const jit::SourceRange& range) {
  const auto place = range.findSourceRangeThatGenerated().value_or(range).file_line_col();
  if (!place || std::get<0>(*place).empty()) return {};
  return c10::str(std::get<0>(*place), ":", std::get<1>(*place));
}

/// "layers.3" for the value of `self.layers[3]`, and nothing for one that is not an attribute.
std::optional<std::string> attribute_path(const jit::Value* value) {
  const jit::Node* node = value->node();
  if (value == node->owningGraph()->inputs().front()) return "";
  if (node->kind() != prim::GetAttr) return std::nullopt;
  const auto owner = attribute_path(node->input());
  return owner ? std::optional(joined(*owner, node->s(c10::attr::name))) : std::nullopt;
}

template <class Visit>
void for_each_node(const jit::Block* block, const Visit& visit) {
  for (const jit::Node* node : block->nodes()) {
    visit(node);
    for (const jit::Block* inner : node->blocks()) for_each_node(inner, visit);
  }
}

/// Searches one function for side effects.
class EffectSearch {
 public:
  /// `first` is the function's first argument, where that is known.
  static std::optional<Reason> in(const jit::Function& function, std::optional<c10::IValue> first,
                                  std::string module) {
    const jit::Graph& graph = graph_of(function);
    return EffectSearch(std::move(first), std::move(module)).in_block(graph.block());
  }

 private:
  EffectSearch(std::optional<c10::IValue> first, std::string module)
      : first_(std::move(first)), module_(std::move(module)) {}

  /// The value of a flag or an attribute.
  [[nodiscard]] std::optional<c10::IValue> known(const jit::Value* value) const {
    const jit::Node* node = value->node();
    if (node == node->owningGraph()->param_node()) {
      return value->offset() == 0 ? first_ : std::nullopt;
    }
    if (node->kind() == prim::Constant) return jit::toIValue(value);
    if (node->kind() != prim::GetAttr && node->kind() != c10::aten::__not__) return std::nullopt;
    const auto operand = known(node->input());
    if (operand && operand->isBool()) return !operand->toBool();
    if (!operand || !operand->isObject()) return std::nullopt;
    return operand->toObjectRef().getAttr(node->s(c10::attr::name));
  }

  [[nodiscard]] std::optional<Reason> in_block(const jit::Block* block) const {
    for (const jit::Node* node : block->nodes()) {
      if (auto reason = in_node(node)) return reason;
      auto blocks = node->blocks();
      if (node->kind() == prim::If) {
        if (const auto flag = known(node->input()))
          blocks = blocks.slice(flag->toBool() ? 0 : 1, 1);
      }
      for (const jit::Block* inner : blocks) {
        if (auto reason = in_block(inner)) return reason;
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] std::optional<Reason> in_node(const jit::Node* node) const {
    switch (node->kind()) {
      case prim::Print:
        return found(node, "prints");
      case prim::PythonOp:
        return found(node, "calls back into Python");
      case prim::fork:
      case prim::awaitable:
      case prim::rpc_async:
      case prim::rpc_sync:
      case prim::rpc_remote:
        return found(node, "hands work to another thread or process");
      case prim::AddStatValue:
      case prim::TimePoint:
        return found(node, "logs a statistic");
      case c10::aten::save:
        return found(node, "writes a file");
      case c10::aten::manual_seed:
        return found(node, "sets a seed");
      case c10::cuda::synchronize:
        return found(node, "waits for the GPU");
      case prim::CallMethod:
        return in_method(node, node->s(c10::attr::name));
      case prim::Enter:
        return in_method(node, "__enter__");
      case prim::Exit:
        return in_method(node, "__exit__");
      case prim::CallFunction: {
        const auto* callee = node->input(0)->type()->expectRef<c10::FunctionType>().function();
        return callee->isGraphFunction() ? in(*callee, std::nullopt, module_) : std::nullopt;
      }
      default:
        return std::nullopt;
    }
  }

  [[nodiscard]] std::optional<Reason> in_method(const jit::Node* node,
                                                const std::string& name) const {
    const auto owner = known(node->input(0));
    const auto type = owner && owner->isObject() ? owner->toObjectRef().type()
                                                 : node->input(0)->type()->cast<c10::ClassType>();
    if (!type) return found(node, "chooses at run time which module to call");

    const std::string class_name = type->name()->qualifiedName();
    if (class_name == kSavedWrapperClass) {
      // A wrapper inside this call steps aside and runs the method that its first argument names.
      const auto self = known(node->input(1));
      const auto& method = node->input(1)->type()->expectRef<c10::ClassType>().getMethod(
          known(node->input(2))->toStringRef());
      return in(method, self, module_);
    }
    const jit::Function& method = type->getMethod(name);
    if (!method.isGraphFunction()) {
      return found(node, "calls " + name + " of the C++ class " + type->name()->name());
    }
    const auto path = type->is_module() ? attribute_path(node->input(0)) : std::nullopt;
    return in(method, owner, joined(module_, path.value_or("")));
  }

  [[nodiscard]] Reason found(const jit::Node* node, std::string cause) const {
    return {module_, std::move(cause), location_of(node->sourceRange()),
            "Move that out of the call, or put it behind a bool attribute that is off."};
  }

  std::optional<c10::IValue> first_;
  std::string module_;
};

/// A call of a method of a module's descendant, as it stands in the module's code.
struct CallSite {
  jit::SourceRange range;
  std::string frame;  ///< As the interpreter names the callee: "3(Linear)::forward".
  std::string path;   ///< "layers.3"
  const jit::Function* callee;
};

class ScriptMonitor final : public EffectMonitor {
 public:
  explicit ScriptMonitor(const jit::Function& function) : root_(function) {
    if (!function.isGraphFunction()) return;
    // A frozen module's nodes refer to methods that freezing has deleted, and reading its frames
    // would follow those references.
    readable_ = true;
    for_each_node(graph_of(function).block(), [&](const jit::Node* node) {
      if (node->callstack()) readable_ = false;
    });
  }

  /// Its attributes are watched, and `first_side_effect` finds every way out of TorchScript.
  bool is_self_contained() override { return root_.isGraphFunction(); }

  [[nodiscard]] bool is_native() const override { return !root_.isGraphFunction(); }

  /// A frame names only the last step to its module, "3" for "layers.3", so the rest is looked up
  /// at the place of the call.
  std::string module() override {
    if (!following()) return {};
    const auto frames = jit::currentModuleHierarchy();
    const auto places = jit::currentCallstack();  // Innermost first.
    if (frames.size() != places.size()) return {};

    // The code that a failed guard of the fuser falls back to is named from the root again.
    size_t first = 0;
    for (size_t i = 0; i < frames.size(); ++i) {
      if (frames[i].ends_with("::fallback_function")) first = i;
    }
    std::string path;
    const jit::Function* function = &root_;
    for (size_t i = first + 1; i < frames.size(); ++i) {
      const CallSite* site = find_site(*function, frames[i], places[frames.size() - i].range);
      if (site == nullptr) break;
      path = joined(path, site->path);
      function = site->callee;
    }
    return path;
  }

  std::string location() override {
    if (!following()) return {};
    for (const auto& frame : jit::currentCallstack()) {
      auto place = location_of(frame.range);
      if (!place.empty() && place.find("/torch/nn/") == std::string::npos) return place;
    }
    return {};
  }

 private:
  [[nodiscard]] bool following() const {
    return readable_ && std::this_thread::get_id() == thread_;
  }

  /// Null if there is none, or if several cannot be told apart, as a trace's may not.
  const CallSite* find_site(const jit::Function& caller, std::string_view frame,
                            const jit::SourceRange& range) {
    const CallSite* match = nullptr;
    for (const CallSite& site : sites_of(caller)) {
      const bool named = site.path.empty() ? frame.ends_with(site.frame) : frame == site.frame;
      if (!named || site.range != range) continue;
      if (match != nullptr && match->path != site.path) return nullptr;
      match = &site;
    }
    return match;
  }

  const std::vector<CallSite>& sites_of(const jit::Function& caller) {
    const auto [entry, is_new] = sites_.try_emplace(&caller);
    std::vector<CallSite>& sites = entry->second;
    if (!is_new) return sites;
    for_each_node(graph_of(caller).block(), [&](const jit::Node* node) {
      if (node->kind() != prim::CallMethod) return;
      const auto type = node->input(0)->type()->cast<c10::ClassType>();
      const auto path = attribute_path(node->input(0));
      if (!type || !type->is_module() || !path) return;
      const std::string& method = node->s(c10::attr::name);
      const auto frame =
          c10::str(path->substr(path->rfind('.') + 1), "(", type->name()->name(), ")::", method);
      sites.push_back({node->sourceRange(), frame, *path, &type->getMethod(method)});
    });
    return sites;
  }

  const jit::Function& root_;
  bool readable_ = false;
  std::thread::id thread_ = std::this_thread::get_id();
  std::unordered_map<const jit::Function*, std::vector<CallSite>> sites_;
};

}  // namespace

std::optional<Reason> first_side_effect(const jit::Function& function,
                                        std::optional<c10::IValue> self) {
  return EffectSearch::in(function, std::move(self), "");
}

std::unique_ptr<EffectMonitor> make_script_monitor(const jit::Function& function) {
  return std::make_unique<ScriptMonitor>(function);
}

int64_t script_settling_calls() {
  // The executor profiles, and so does each part that it then splits off to differentiate. The
  // next call compiles, and the one after is the first to do no more than run the plan.
  return 2 * static_cast<int64_t>(jit::getNumProfiledRuns().load()) + 2;
}

}  // namespace cudagraph_ext::detail
