#include "script_call.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/class_type.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <utility>

#include "script_code.h"
#include "script_value.h"
#include "script_watch.h"

namespace cudagraph_ext::detail {
namespace {

using torch::jit::Stack;

struct Flattened {
  Signature signature;
  Tensors tensors;
  Remainder remainder;

  explicit Flattened(c10::ArrayRef<c10::IValue> values) {
    for (const auto& value : values) flatten(value, signature, tensors, remainder);
  }

  bool operator==(const Flattened& other) const {
    return signature == other.signature &&
           std::equal(tensors.begin(), tensors.end(), other.tensors.begin(), other.tensors.end(),
                      [](const at::Tensor& a, const at::Tensor& b) { return a.is_same(b); });
  }
};

struct ScriptResultShape final : ResultShape {
  c10::IValue value;  ///< Its tensors are empty stand-ins.

  [[nodiscard]] bool equals(const ResultShape& other) const override {
    return Flattened(value).signature ==
           Flattened(static_cast<const ScriptResultShape&>(other).value).signature;
  }
};

struct ScriptFrontend final : Frontend {
  void warn(const std::string& message) override { TORCH_WARN(message); }
};

Frontend& script_frontend() {
  static auto& frontend = *new ScriptFrontend;
  return frontend;
}

class ScriptCall final : public Call {
 public:
  ScriptCall(std::shared_ptr<torch::jit::Function> function, Stack arguments)
      : Call(script_frontend()), function_(std::move(function)), arguments_(std::move(arguments)) {
    signature.add(reinterpret_cast<intptr_t>(function_.get()));
    for (const auto& argument : arguments_) flatten(argument, signature, inputs, remainder_);
    if (!remainder_.unsupported.empty()) {
      refusal = because("takes " + remainder_.unsupported,
                        "Pass tensors and plain values, in tuples, lists and dicts.");
    }
  }

  void run() override { run_on(arguments_); }

  void run_with(at::TensorList tensors) override { run_on(arguments_with(tensors)); }

  /// A callable's are the tensors of its one list, and a method's are those after `self`.
  std::vector<Argument> arguments() override {
    std::vector<Argument> found;
    if (!function_->isGraphFunction()) {
      for (size_t i = 0; i < inputs.size(); ++i) found.push_back({i, "", i, ""});
      return found;
    }
    for (size_t i = 1, input = 0; i < arguments_.size(); ++i) {
      const c10::IValue& value = arguments_[i];
      const size_t tensors = Flattened(value).tensors.size();
      Argument& argument = found.emplace_back();
      argument.position = i - 1;
      argument.name = function_->getSchema().arguments()[i].name();
      if (value.isTensor() && tensors == 1) argument.input = input;
      if (!value.isTensor() && !value.isNone()) argument.type = value.tagKind();
      input += tensors;
    }
    return found;
  }

  bool changed_arguments() override { return changed_arguments_; }

  Result take_result(Watch& watch) override {
    Tensors tensors = result_tensors(watch);
    const at::Tensor stand_in = at::detail::empty_cpu({0}, at::kByte);
    auto shape = std::make_shared<ScriptResultShape>();
    shape->value = with_tensors(std::exchange(result, {}), [&] { return at::Tensor(stand_in); });
    return {std::move(shape), std::move(tensors)};
  }

  void set_result(const ResultShape& shape, at::TensorList tensors) override {
    const auto* next = tensors.begin();
    result =
        with_tensors(static_cast<const ScriptResultShape&>(shape).value, [&] { return *next++; });
  }

  Tensors result_tensors(Watch& /*watch*/) override {
    Flattened flat(result);
    if (!flat.remainder.objects.empty()) {
      flat.remainder.unsupported =
          "an instance of " + flat.remainder.objects.front()->type()->name()->name();
    }
    if (!flat.remainder.unsupported.empty()) {
      throw Refusal{because("returns " + flat.remainder.unsupported,
                            "Return tensors and plain values, in tuples, lists and dicts.")};
    }
    return std::move(flat.tensors);
  }

  Tensors peek_result() override { return Flattened(result).tensors; }

  std::shared_ptr<Watch> watch() override {
    const auto objects_of = [](Call& call) -> c10::ArrayRef<c10::ivalue::Object*> {
      return static_cast<ScriptCall&>(call.user_call()).remainder_.objects;
    };
    return watch_script_objects(*this, objects_of, function_.get());
  }

  std::unique_ptr<EffectMonitor> make_monitor() override { return make_script_monitor(*function_); }

  std::shared_ptr<Call> keep() override {
    // The caller may change its lists and dicts once this call has returned.
    return std::make_shared<ScriptCall>(function_, arguments_with(inputs));
  }

  c10::IValue result;

 private:
  [[nodiscard]] Stack arguments_with(at::TensorList tensors) const {
    const auto* next = tensors.begin();
    Stack arguments;
    for (const auto& argument : arguments_) {
      arguments.push_back(with_tensors(argument, [&] { return *next++; }));
    }
    return arguments;
  }

  void run_on(const Stack& arguments) {
    const Flattened before(arguments);
    Stack stack = arguments;
    function_->run(stack);
    result = std::move(stack.front());
    changed_arguments_ = Flattened(arguments) != before;
  }

  std::shared_ptr<torch::jit::Function> function_;
  Stack arguments_;
  Remainder remainder_;
  bool changed_arguments_ = false;
};

}  // namespace

c10::IValue call_script(Wrapper& wrapper, std::shared_ptr<torch::jit::Function> function,
                        Stack arguments) {
  ScriptCall call(std::move(function), std::move(arguments));
  wrapper.call(call);
  return std::move(call.result);
}

c10::IValue call_method(Wrapper& wrapper, torch::jit::Function& method, Stack arguments) {
  std::shared_ptr<torch::jit::Function> borrowed(std::shared_ptr<void>(), &method);
  return call_script(wrapper, std::move(borrowed), std::move(arguments));
}

void check_pads(const GraphedOptions& options, const torch::jit::Function& method) {
  const c10::FunctionSchema& schema = method.getSchema();
  for (const Pad& pad : options.pad) {
    for (const Pad::Argument& argument : pad.arguments) {
      if (argument.name ? schema.argumentIndexWithName(*argument.name).value_or(0) > 0
                        : argument.position + 1 < std::ssize(schema.arguments())) {
        continue;
      }
      throw std::invalid_argument(
          c10::str("cannot pad the argument ", argument.str(), ": there is none in ", schema));
    }
  }
}

std::shared_ptr<Wrapper> make_script_wrapper(GraphedOptions options) {
  options.validate();
  options.warmup = std::max(options.warmup, script_settling_calls());
  return std::make_shared<Wrapper>(std::move(options));
}

}  // namespace cudagraph_ext::detail
