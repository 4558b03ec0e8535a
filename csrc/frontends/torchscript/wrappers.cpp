#include "wrappers.h"

#include <ATen/core/builtin_function.h>

#include <stdexcept>

#include "saved_wrapper.h"
#include "script_call.h"

namespace cudagraph_ext {

namespace detail {

std::vector<std::shared_ptr<Graph>> WrapperHandle::graphs() const { return wrapper_->graphs(); }
Report WrapperHandle::explain() const { return wrapper_->explain(); }
void WrapperHandle::freeze() const { wrapper_->freeze(); }
void WrapperHandle::settle() const { wrapper_->settle(); }
void WrapperHandle::reset() const { wrapper_->reset(); }

}  // namespace detail

namespace {

GraphedOptions named(GraphedOptions options, const std::string& default_name) {
  if (!options.name) options.name = default_name;
  return options;
}

std::shared_ptr<detail::Wrapper> wrapper_for(const torch::jit::Module& module,
                                             GraphedOptions options) {
  if (const auto* forward = module.type()->findMethod("forward")) {
    detail::check_pads(options, *forward);
  }
  return detail::make_script_wrapper(named(std::move(options), module.type()->name()->name()));
}

std::shared_ptr<detail::Wrapper> saved_or_new_wrapper(const torch::jit::Module& module) {
  auto saved = detail::saved_wrapper_of(module);
  return saved ? saved : wrapper_for(module, {});
}

}  // namespace

GraphedModule::GraphedModule(torch::jit::Module module)
    : WrapperHandle(saved_or_new_wrapper(module)), module_(std::move(module)) {}

GraphedModule::GraphedModule(torch::jit::Module module, GraphedOptions options)
    : WrapperHandle(wrapper_for(module, std::move(options))), module_(std::move(module)) {}

c10::IValue GraphedModule::forward(std::vector<c10::IValue> inputs,
                                   const torch::jit::Kwargs& kwargs) const {
  return call("forward", std::move(inputs), kwargs);
}

c10::IValue GraphedModule::call(const std::string& name, std::vector<c10::IValue> inputs,
                                const torch::jit::Kwargs& kwargs) const {
  torch::jit::Function& method = module_.get_method(name).function();
  inputs.insert(inputs.begin(), module_._ivalue());
  method.getSchema().checkAndNormalizeInputs(inputs, kwargs);
  auto* plain = name == "forward" ? module_.type()->findMethod(detail::kPlainForward) : nullptr;
  return detail::call_method(*wrapper_, plain != nullptr ? *plain : method, std::move(inputs));
}

GraphedFunction::GraphedFunction(Callable callable, GraphedOptions options)
    : WrapperHandle(std::make_shared<detail::Wrapper>(named(std::move(options), "function"))) {
  if (!callable) throw std::invalid_argument("GraphedFunction: the callable is empty");
  const c10::Argument tensors("tensors", c10::ListType::ofTensors());
  function_ = std::make_shared<torch::jit::BuiltinOpFunction>(
      "function", c10::FunctionSchema("function", "", {tensors}, {tensors}),
      [callable = std::move(callable)](torch::jit::Stack& stack) {
        stack.front() = callable(stack.front().toTensorVector());
      });
}

std::vector<at::Tensor> GraphedFunction::operator()(const std::vector<at::Tensor>& inputs) const {
  return detail::call_script(*wrapper_, function_, {c10::IValue(inputs)}).toTensorVector();
}

}  // namespace cudagraph_ext
