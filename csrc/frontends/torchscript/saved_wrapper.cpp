#include "saved_wrapper.h"

#include <torch/csrc/jit/ir/ir.h>
#include <torch/custom_class.h>

#include <stdexcept>

#include "../../driver/error.h"
#include "saved_options.h"
#include "script_call.h"

namespace cudagraph_ext::detail {
namespace {

namespace jit = torch::jit;

constexpr const char* kWrapperAttribute = "_cudagraph_ext";

/// Saved files call `call` and `__setstate__`, so their schemas never change.
struct SavedWrapper : torch::CustomClassHolder {
  explicit SavedWrapper(GraphedOptions given)
      : options(std::move(given)), wrapper(make_script_wrapper(options)) {}

  /// `arguments` is a tuple of those that follow `self`.
  c10::IValue call(c10::IValue self, const std::string& method, const c10::IValue& arguments) {
    jit::Function* function = self.toObjectRef().type()->findMethod(method);
    if (function == nullptr) {
      throw GraphError("'" + options.name.value_or("") +
                       "' has lost its code, as it does when it is frozen after cg.script. Freeze "
                       "it first: cg.script(torch.jit.freeze(module)).");
    }
    const auto& rest = arguments.toTupleRef().elements();
    jit::Stack stack;
    stack.reserve(1 + rest.size());
    stack.push_back(std::move(self));
    stack.insert(stack.end(), rest.begin(), rest.end());
    return call_method(*wrapper, *function, std::move(stack));
  }

  GraphedOptions options;
  std::shared_ptr<Wrapper> wrapper;
};

const auto registration =
    torch::class_<SavedWrapper>("cudagraph_ext", "Wrapper")
        .def("call", &SavedWrapper::call)
        .def_pickle(
            [](const c10::intrusive_ptr<SavedWrapper>& self) {
              return save_options(self->options);
            },
            [](SavedOptions saved) {  // def_pickle takes its state by value.
              return c10::make_intrusive<SavedWrapper>(restore_options(saved));
            });

/// An instance of a new class, with the same constants and attribute values but no methods. Many
/// modules may share one class, so the original's cannot be changed.
jit::Module with_new_class(const jit::Module& module) {
  const auto type = module.type();
  const auto unit = module._ivalue()->compilation_unit();
  c10::QualifiedName name = *type->name();
  while (unit->get_type(name)) name = unit->mangle(name);

  jit::Module copy(name, unit);
  for (size_t i = 0; i < type->numAttributes(); ++i) {
    copy.register_attribute(type->getAttributeName(i), type->getAttribute(i),
                            module._ivalue()->getSlot(i), type->is_parameter(i),
                            type->is_buffer(i));
  }
  for (size_t i = 0; i < type->numConstants(); ++i) {
    copy.type()->addConstant(type->getConstantName(i), type->getConstant(i));
  }
  return copy;
}

/// A function of `module`'s class that has `original`'s schema, and `graph` as its code.
jit::Function* define_like(const jit::Function& original, const jit::Module& module,
                           const std::string& name, std::shared_ptr<jit::Graph> graph) {
  const c10::TypePtr old_class = graph->inputs().front()->type();
  const auto remap = [&](const c10::TypePtr& type) -> c10::TypePtr {
    return type == old_class ? module.type() : type;
  };
  graph->remapTypes(remap);
  jit::Function* function = module._ivalue()->compilation_unit()->create_function(
      c10::QualifiedName(*module.type()->name(), name), std::move(graph));
  function->setSchema(original.getSchema().cloneWithRemappedTypes(remap).cloneWithName(name, ""));
  return function;
}

jit::Function* copy_function(const jit::Function& original, const jit::Module& module,
                             const std::string& name) {
  return define_like(original, module, name, jit::toGraphFunction(original).graph()->copy());
}

/// `return self.<wrapper>.call(self, "<plain forward>", (arguments...))`, with `forward`'s types.
std::shared_ptr<jit::Graph> call_of_wrapper(const jit::Function& forward) {
  const auto& schema = forward.getSchema();
  auto graph = std::make_shared<jit::Graph>();
  for (const auto& argument : schema.arguments()) {
    graph->addInput(argument.name())->setType(argument.type());
  }
  jit::Value* self = graph->inputs().front();
  jit::Value* wrapper = graph->insertGetAttr(self, kWrapperAttribute);
  jit::Value* method = graph->insertConstant(kPlainForward);
  jit::Value* arguments = graph->insertNode(graph->createTuple(graph->inputs().slice(1)))->output();
  jit::Node* call =
      graph->insertNode(graph->create(c10::prim::CallMethod, {wrapper, self, method, arguments}));
  call->s_(c10::attr::name, "call")->output()->setType(c10::AnyType::get());
  graph->registerOutput(
      graph->insertUncheckedCast(call->output(), schema.returns().front().type()));
  return graph;
}

}  // namespace

jit::Module with_saved_wrapper(const jit::Module& module, GraphedOptions options) {
  const auto type = module.type();
  const std::string class_name = type->name()->name();
  if (!type->hasMethod("forward")) {
    throw std::invalid_argument("cannot script " + class_name + ": it has no compiled forward");
  }
  if (type->hasMethod("__setstate__")) {
    throw std::invalid_argument("cannot script " + class_name +
                                ": its __setstate__ would not restore the wrapper. Make it the "
                                "child of a module that calls it, and script that.");
  }
  if (!options.name) options.name = class_name;
  check_pads(options, type->getMethod("forward"));
  const c10::IValue wrapper(c10::make_intrusive<SavedWrapper>(std::move(options)));

  jit::Module copy = with_new_class(module);
  copy.register_attribute(kWrapperAttribute, wrapper.type(), wrapper);
  const bool wrapped_already = type->hasMethod(kPlainForward);
  for (const jit::Function* method : type->methods()) {
    const bool moves = method->name() == "forward" && !wrapped_already;
    copy.type()->addMethod(copy_function(*method, copy, moves ? kPlainForward : method->name()));
  }
  if (!wrapped_already) {
    const jit::Function& plain = copy.type()->getMethod(kPlainForward);
    copy.type()->addMethod(define_like(plain, copy, "forward", call_of_wrapper(plain)));
  }

  // A hook may be registered several times, and is defined once.
  const auto copy_hook = [&](const jit::Function* hook) {
    jit::Function* defined = copy.type()->findHook(hook->name());
    return defined != nullptr ? defined : copy_function(*hook, copy, hook->name());
  };
  for (const auto* hook : type->getForwardPreHooks()) {
    copy.type()->addForwardPreHook(copy_hook(hook));
  }
  for (const auto* hook : type->getForwardHooks()) copy.type()->addForwardHook(copy_hook(hook));
  return copy;
}

std::shared_ptr<Wrapper> saved_wrapper_of(const jit::Module& module) {
  if (!module.hasattr(kWrapperAttribute)) return nullptr;
  return module.attr(kWrapperAttribute).toCustomClass<SavedWrapper>()->wrapper;
}

}  // namespace cudagraph_ext::detail
