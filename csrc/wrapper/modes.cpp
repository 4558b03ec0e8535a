#include "modes.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/cuda/tunable/Tunable.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/anomaly_mode.h>

#include <bit>
#include <utility>

#include "../compat/blas.h"
#include "../compat/versions.h"
#include "../trace/weight_casts.h"

namespace cudagraph_ext::detail {
namespace {

using at::Context;
namespace autocast = at::autocast;

struct Flag {
  int (*get)(Context&);
  void (*set)(Context&, int) = nullptr;
};

template <auto Get, auto Set>
constexpr Flag kOfContext{
    [](Context& c) { return static_cast<int>((c.*Get)()); },
    [](Context& c, int value) { (c.*Set)(static_cast<decltype((c.*Get)())>(value)); }};

template <auto Get, auto Set>
constexpr Flag kOfThread{[](Context&) { return static_cast<int>(Get()); },
                         [](Context&, int value) { Set(value != 0); }};

template <at::DeviceType Device>
constexpr Flag kAutocast{[](Context&) {
                           return static_cast<int>(autocast::get_autocast_dtype(Device)) << 1 |
                                  (autocast::is_autocast_enabled(Device) ? 1 : 0);
                         },
                         [](Context&, int value) {
                           autocast::set_autocast_dtype(Device,
                                                        static_cast<at::ScalarType>(value >> 1));
                           autocast::set_autocast_enabled(Device, (value & 1) != 0);
                         }};

template <at::Float32Backend Backend, at::Float32Op Op>
constexpr Flag kPrecision{
    [](Context& c) { return static_cast<int>(c.float32Precision(Backend, Op)); },
    [](Context& c, int value) {
      c.setFloat32Precision(Backend, Op, static_cast<at::Float32Precision>(value));
    }};

template <auto Get, auto Set>
constexpr Flag kReduction{
    [](Context& c) { return static_cast<int>((c.*Get)()); },
    [](Context& c, int value) {
      const auto option = static_cast<at::CuBLASReductionOption>(value);
      (c.*Set)(option == at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK,
               option != at::CuBLASReductionOption::DisallowReducedPrecisionDisallowSplitK);
    }};

constexpr Flag kDeterminism{
    [](Context& c) {
      return (c.deterministicAlgorithms() ? 1 : 0) | (c.deterministicAlgorithmsWarnOnly() ? 2 : 0);
    },
    [](Context& c, int value) { c.setDeterministicAlgorithms((value & 1) != 0, value >= 2); }};

/// As the digits of one number.
constexpr Flag kAttentionOrder{[](Context& c) {
                                 int digits = 0;
                                 for (const auto backend : c.sDPPriorityOrder()) {
                                   digits =
                                       digits * at::num_sdp_backends + static_cast<int>(backend);
                                 }
                                 return digits;
                               },
                               [](Context& c, int digits) {
                                 std::vector<int64_t> order(at::num_sdp_backends);
                                 for (auto at = order.rbegin(); at != order.rend(); ++at) {
                                   *at = digits % at::num_sdp_backends;
                                   digits /= at::num_sdp_backends;
                                 }
                                 c.setSDPPriorityOrder(order);
                               }};

constexpr Flag kCarveout{
    [](Context& c) { return c._SMCarveout_EXPERIMENTAL().value_or(-1); },
    [](Context& c, int value) {
      c._setSMCarveout_EXPERIMENTAL(value < 0 ? std::nullopt : std::optional(value));
    }};

constexpr Flag kTunable{
    [](Context&) { return at::cuda::tunable::getTuningContext()->IsTunableOpEnabled() ? 1 : 0; },
    [](Context&, int on) { at::cuda::tunable::getTuningContext()->EnableTunableOp(on != 0); }};

constexpr Flag kDefaultDtype{
    [](Context&) { return static_cast<int>(c10::get_default_dtype_as_scalartype()); },
    [](Context&, int value) {
      c10::set_default_dtype(c10::scalarTypeToTypeMeta(static_cast<at::ScalarType>(value)));
    }};

// frontends/python/native_roles.cpp lets a call read and set these, and no others.
constexpr std::array kFlags {
  kOfThread<c10::GradMode::is_enabled, c10::GradMode::set_enabled>,
      Flag{[](Context&) { return c10::InferenceMode::is_enabled() ? 1 : 0; }},
      Flag{[](Context&) { return torch::autograd::AnomalyMode::is_enabled() ? 1 : 0; }},
      kAutocast<at::kCUDA>, kAutocast<at::kCPU>,
      kOfThread<autocast::is_autocast_cache_enabled, autocast::set_autocast_cache_enabled>,
      Flag{[](Context&) { return casts_outlive_call() ? 1 : 0; }}, kDefaultDtype, kDeterminism,
      kOfContext<&Context::deterministicFillUninitializedMemory,
                 &Context::setDeterministicFillUninitializedMemory>,
      kOfContext<&Context::userEnabledCuDNN, &Context::setUserEnabledCuDNN>,
      kOfContext<&Context::benchmarkCuDNN, &Context::setBenchmarkCuDNN>,
      kOfContext<&Context::benchmarkLimitCuDNN, &Context::setBenchmarkLimitCuDNN>,
      kOfContext<&Context::deterministicCuDNN, &Context::setDeterministicCuDNN>,
      kOfContext<&Context::userEnabledMkldnn, &Context::setUserEnabledMkldnn>,
      kOfContext<&Context::userEnabledFlashSDP, &Context::setSDPUseFlash>,
      kOfContext<&Context::userEnabledFA3SDP, &Context::setSDPUseFA3>,
      kOfContext<&Context::userEnabledMemEfficientSDP, &Context::setSDPUseMemEfficient>,
      kOfContext<&Context::userEnabledMathSDP, &Context::setSDPUseMath>,
      kOfContext<&Context::userEnabledCuDNNSDP, &Context::setSDPUseCuDNN>,
      kOfContext<&Context::userEnabledOverrideableSDP, &Context::setSDPUseOverrideable>,
      kOfContext<&Context::allowFP16BF16ReductionMathSDP,
                 &Context::setAllowFP16BF16ReductionMathSDP>,
      kAttentionOrder, kPrecision<at::Float32Backend::CUDA, at::Float32Op::MATMUL>,
      kPrecision<at::Float32Backend::CUDA, at::Float32Op::CONV>,
      kPrecision<at::Float32Backend::CUDA, at::Float32Op::RNN>,
      kPrecision<at::Float32Backend::MKLDNN, at::Float32Op::MATMUL>,
      kReduction<&Context::allowFP16ReductionCuBLAS, &Context::setAllowFP16ReductionCuBLAS>,
      kReduction<&Context::allowBF16ReductionCuBLAS, &Context::setAllowBF16ReductionCuBLAS>,
      kOfContext<&Context::allowFP16AccumulationCuBLAS, &Context::setAllowFP16AccumulationCuBLAS>,
      kOfContext<&Context::blasPreferredBackend, &Context::setBlasPreferredBackend>,
      kOfContext<&Context::linalgPreferredBackend, &Context::setLinalgPreferredBackend>, kCarveout,
      kTunable,
#if CUDAGRAPH_EXT_TORCH >= 213
      kOfContext<&Context::cudnnDepthwiseKernel, &Context::setCuDNNDepthwiseKernel>,
#endif
#if CUDAGRAPH_EXT_TORCH >= 214
      kOfContext<&Context::preferCublasltGroupedGemm, &Context::setPreferCublasltGroupedGemm>,
#endif
#if CUDAGRAPH_EXT_TORCH >= 215
      kOfContext<&Context::userEnabledFA4SDP, &Context::setSDPUseFA4>,
      kOfContext<&Context::allowNativeAot, &Context::setAllowNativeAot>,
      kOfContext<&Context::maskUnconditionalNativeAot, &Context::setMaskUnconditionalNativeAot>,
#endif
};
static_assert(kFlags.size() <= Modes::kMostFlags);
static_assert(at::num_sdp_backends <= 5, "their order no longer fits in a flag");

}  // namespace

// Every call pays for this, so the table is unrolled.
Modes Modes::current() {
  Context& context = at::globalContext();
  Modes modes;
  [&]<size_t... I>(std::index_sequence<I...>) {
    ((modes.flags_[I] = static_cast<int16_t>(std::get<I>(kFlags).get(context))), ...);
  }
  (std::make_index_sequence<kFlags.size()>());
  modes.workspace_bytes_ = compat::workspace_sizes();
  modes.excluded_keys_ = c10::impl::tls_local_dispatch_key_set().excluded_.raw_repr();
  return modes;
}

void Modes::apply() const {
  const Modes now = current();
  for (size_t i = 0; i < kFlags.size(); ++i) {
    if (kFlags[i].set != nullptr && now.flags_[i] != flags_[i]) {
      kFlags[i].set(at::globalContext(), flags_[i]);
    }
  }
  if (now.workspace_bytes_ != workspace_bytes_) compat::set_workspace_sizes(workspace_bytes_);
}

void Modes::add_to(Signature& signature) const {
  for (const int64_t word : std::bit_cast<std::array<int64_t, kMostFlags / 4>>(flags_)) {
    signature.add(word);
  }
  for (const size_t bytes : workspace_bytes_) signature.add(static_cast<int64_t>(bytes));
  signature.add(static_cast<int64_t>(excluded_keys_));
}

}  // namespace cudagraph_ext::detail
