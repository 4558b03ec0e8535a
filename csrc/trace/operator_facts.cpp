#include "operator_facts.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "../ir/words.h"

namespace cudagraph_ext::detail {
namespace {

/// cuSOLVER, cuFFT and cuSPARSE keep device state in their handles and plans.
bool has_hidden_state(std::string_view name) {
  return has_one_of(name, {"linalg_", "cholesky", "lu_", "triangular", "geqrf", "ormqr", "_fft_",
                           "sparse", "cslt"}) &&
         !has_one_of(name, {"norm", "elu_", "glu_", "silu_", "cross", "vecdot"});
}

Effect effect_of(std::string_view name, const c10::Argument& argument, bool changes_data) {
  if (argument.alias_info() != nullptr && argument.alias_info()->isWrite() && changes_data) {
    const bool blind = argument.is_out() || is_one_of(name, {"copy_", "fill_", "zero_"});
    return blind ? Effect::Overwrites : Effect::Updates;
  }
  return is_one_of(argument.name(), {"dropout_state", "reserve"}) ? Effect::Updates : Effect::Reads;
}

OperatorFacts describe(const c10::OperatorHandle& handle) {
  const c10::FunctionSchema& schema = handle.schema();
  OperatorFacts facts;
  facts.name = schema.name();
  facts.overload = schema.overload_name();
  facts.hash = std::hash<c10::OperatorName>()(schema.operator_name());
  const bool aten = facts.name.starts_with("aten::");
  const std::string_view name = aten ? std::string_view(facts.name).substr(6) : "";
  const bool changes_data = !handle.hasTag(at::Tag::inplace_view) &&
                            !is_one_of(name, {"record_stream", "requires_grad_", "retain_grad"});
  for (const c10::Argument& argument : schema.arguments()) {
    const auto index = static_cast<int>(facts.effects.size());
    if (is_one_of(argument.name(), {"training", "use_input_stats"})) {
      facts.training_argument = index;
    }
    if (argument.name() == "generator") facts.generator_argument = index;
    facts.effects.push_back(effect_of(name, argument, changes_data));
    if (facts.effects.back() == Effect::Reads && argument.name().starts_with("running_") &&
        !has_one_of(name, {"backward", "no_update", "no_training"})) {
      facts.running_statistics.push_back(index);
    }
  }
  facts.results = schema.returns().size();
  // The last only tell torch which of its own kernels to choose.
  facts.ignored =
      starts_with_one_of(facts.name, {"cudagraph_ext::", "profiler::", "_native_aot::"});
  facts.mutates = changes_data && std::ranges::any_of(schema.returns(), [](const auto& result) {
                    return result.alias_info() != nullptr && result.alias_info()->isWrite();
                  });
  facts.understood = aten && !has_hidden_state(name);
  facts.collective = has_one_of(facts.name.substr(0, facts.name.find(':')), {"c10d", "symm_mem"});
  facts.foreign = !aten && !facts.collective &&
                  !starts_with_one_of(facts.name, {"inductor::", "prims::", "prim::"});
  facts.only_allocates = has_one_of(name, {"empty"});
  const c10::AliasInfo* alias = facts.results == 1 ? schema.returns()[0].alias_info() : nullptr;
  facts.delegates = facts.only_allocates || (aten && alias != nullptr && !alias->isWrite());
  facts.prefills = facts.only_allocates || name == "scalar_tensor";
  facts.draws = !aten || handle.hasTag(at::Tag::nondeterministic_seeded);
  facts.multiplies = is_one_of(name, {"mm", "bmm", "mv", "dot", "vdot", "addmm", "addmm_", "addmv",
                                      "addmv_", "addbmm", "addbmm_", "baddbmm", "baddbmm_",
                                      "_addmm_activation", "_int_mm", "_scaled_mm", "_grouped_mm"});
  facts.reads_to_host = is_one_of(name, {"_local_scalar_dense", "nonzero", "_unique", "_unique2",
                                         "unique_dim", "unique_consecutive"});
  facts.copies = name == "copy_";
  facts.cudnn = has_one_of(name, {"cudnn_convolution", "cudnn_rnn"});
  facts.cudnn_rnn = name == "_cudnn_rnn";
  facts.transforms = name.starts_with("_fft_");
  return facts;
}

/// `find` gives the operator's handle, if it has one, and is called only for a new name.
const OperatorFacts* look_up(const c10::OperatorName& name, const auto& find) {
  static auto* mutex = new std::mutex;
  static auto* known = new std::unordered_map<c10::OperatorName, OperatorFacts>;
  const std::lock_guard lock(*mutex);
  auto found = known->find(name);
  if (found == known->end()) {
    const std::optional<c10::OperatorHandle> handle = find();
    if (!handle) return nullptr;
    found = known->emplace(name, describe(*handle)).first;
  }
  return &found->second;
}

}  // namespace

const OperatorFacts& facts_of(const c10::OperatorHandle& handle) {
  return *look_up(handle.operator_name(), [&] { return handle; });
}

const OperatorFacts* facts_of(const at::RecordFunction& event) {
  // Asking for the name copies it. Its address is only a hint, as a library may be unloaded.
  thread_local std::array<std::pair<const char*, const OperatorFacts*>, 509> recent{};
  const char* text = event.name();
  auto& [key, facts] = recent[reinterpret_cast<uintptr_t>(text) % recent.size()];
  if (key != text || facts->name != text || facts->overload != event.overload_name()) {
    const auto name = event.operator_name();
    const auto find = [&] { return c10::Dispatcher::singleton().findSchema(*name); };
    const OperatorFacts* found = name ? look_up(*name, find) : nullptr;
    if (found == nullptr) return nullptr;
    key = text;
    facts = found;
  }
  return facts->ignored ? nullptr : facts;
}

Effect effect_on(const OperatorFacts& facts, c10::ArrayRef<const c10::IValue> arguments,
                 size_t index) {
  if (std::ranges::count(facts.running_statistics, index) == 0) return facts.effects[index];
  const bool training = facts.training_argument < 0 ||
                        !arguments[facts.training_argument].isBool() ||
                        arguments[facts.training_argument].toBool();
  return training ? Effect::Updates : Effect::Reads;
}

at::Generator generator_of(const OperatorFacts& facts, c10::ArrayRef<const c10::IValue> arguments) {
  if (facts.generator_argument < 0) return {};
  const c10::IValue& argument = arguments[facts.generator_argument];
  const at::Generator generator = argument.isGenerator() ? argument.toGenerator() : at::Generator();
  return generator.defined() && generator.device().is_cuda() ? generator : at::Generator();
}

double rounding_of(const OperatorFacts& facts, const at::Tensor& result) {
  constexpr double kTenBits = 0x1p-10;
  constexpr double kSevenBits = 0x1p-7;
  const at::ScalarType dtype = result.scalar_type();
  if (dtype == at::kHalf) return kTenBits;
  if (c10::isReducedFloatingType(dtype)) return kSevenBits;
  if (dtype != at::kFloat || !(facts.multiplies || facts.cudnn)) return 0;
  const at::Float32Precision precision = at::globalContext().float32Precision(
      at::Float32Backend::CUDA, facts.multiplies  ? at::Float32Op::MATMUL
                                : facts.cudnn_rnn ? at::Float32Op::RNN
                                                  : at::Float32Op::CONV);
  return precision == at::Float32Precision::TF32 ? kTenBits : 0;
}

double estimate_flops(const OperatorFacts& facts, c10::ArrayRef<const c10::IValue> arguments) {
  const auto sizes = [&](size_t i) {
    const bool usable = i < arguments.size() && arguments[i].isTensor() &&
                        arguments[i].toTensor().defined() && !arguments[i].toTensor().is_nested();
    return usable ? arguments[i].toTensor().sizes() : c10::IntArrayRef();
  };
  const auto count = [](c10::IntArrayRef shape) {
    return static_cast<double>(c10::multiply_integers(shape));
  };
  if (facts.multiplies) {
    const size_t left = has_one_of(facts.name, {"add"}) ? 1 : 0;
    const auto right = sizes(left + 1);
    return 2 * count(sizes(left)) * (right.size() > 1 ? static_cast<double>(right.back()) : 1);
  }
  // For a convolution: the batch's positions, times the weights that each meets.
  if (facts.name == "aten::convolution" && sizes(0).size() > 2) {
    const double stride = count(arguments[3].toDimVector());
    return 2 * count(sizes(0)) / std::max<double>(1, static_cast<double>(sizes(0)[1]) * stride) *
           count(sizes(1));
  }
  if (facts.name == "aten::convolution_backward" && sizes(0).size() > 2) {
    return 4 * count(sizes(0)) / std::max<double>(1, static_cast<double>(sizes(0)[1])) *
           count(sizes(2));
  }
  if (facts.name.starts_with("aten::_scaled_dot_product") && sizes(1).size() == 4) {
    const double passes = facts.name.ends_with("backward") ? 10 : 4;
    return passes * count(sizes(0)) * static_cast<double>(sizes(1)[2]);
  }
  return 0;
}

}  // namespace cudagraph_ext::detail
