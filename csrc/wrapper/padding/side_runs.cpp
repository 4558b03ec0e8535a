#include "side_runs.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/ones_like.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <set>

#include "../../compat/norms.h"
#include "../../ir/words.h"
#include "../autograd/autograd_graph.h"
#include "../autograd/tape.h"
#include "../rollback.h"
#include "../toggles/skipping.h"

namespace cudagraph_ext::detail {
namespace {

/// Results are close within this multiple of the coarsest rounding, or else within the floor.
constexpr double kRoundings = 4;
constexpr double kLeastTolerance = 1e-4;
/// A change to a weight is a small difference of large terms.
constexpr double kUpdateSlack = 4;
/// Rounding may tip a near tie in an `argmax`.
constexpr double kMostTipped = 0.1;

/// Dropout's mask depends on a tensor's shape. While a thread includes this key, there is none.
constexpr c10::DispatchKey kNoDropoutKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

void without_dropout(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard outermost_only(kNoDropoutKey);
  const auto& arguments = op.schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    c10::IValue& value = torch::jit::peek(*stack, i, arguments.size());
    const std::string& name = arguments[i].name();
    if (value.isDouble() && (is_one_of(name, {"dropout", "dropout_p"}) ||
                             (name == "p" && has_one_of(op.schema().name(), {"dropout"})))) {
      value = 0.0;
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kNoDropoutKey),
                     stack);
}

struct Outcome {
  Result result;
  bool finite_gradients = true;
  Tensors changes;    ///< As `SavedTensors::changes`.
  Tensors gradients;  ///< Those that the call itself has left in a `.grad`.
};

bool is_finite(const at::Tensor& tensor) {
  return !tensor.defined() || !is_replayable(tensor) || tensor.isfinite().all().item<bool>();
}

/// One run, with toggles set aside. Its end puts everything back.
class SideRun {
 public:
  SideRun(Call& call, at::TensorList inputs, const Observation& seen)
      : call_(call),
        seen_(seen),
        pause_(inputs),
        device_(seen.device),
        rollback_(inputs, seen),
        toggles_(std::exchange(call.toggles, nullptr)) {}
  SideRun(const SideRun&) = delete;
  SideRun& operator=(const SideRun&) = delete;

  ~SideRun() {
    call_.toggles = std::move(toggles_);
    try {
      rollback_.undo();
    } catch (const c10::Error&) {  // The context is lost, and the next CUDA call will say so.
    }
  }

  /// With `shapes`, only that part of each result has a gradient.
  Outcome run(at::TensorList inputs, bool with_gradients, const std::vector<Sizes>* shapes) {
    call_.run_with(inputs);
    Outcome outcome{call_.take_result(*seen_.watch), true, {}, {}};
    if (with_gradients && seen_.needs_tape) {
      outcome.finite_gradients =
          std::ranges::all_of(gradients_of(outcome.result.tensors, inputs, shapes), is_finite);
    }
    return outcome;
  }

  void add_state(Outcome& outcome) const {
    for (at::Tensor& result : outcome.result.tensors) {
      if (result.defined()) result = result.detach().clone();  // It may be about to be put back.
    }
    outcome.changes = rollback_.values().changes();
    for (size_t i = 0; i < outcome.changes.size(); ++i) {
      at::Tensor& change = outcome.changes[i];
      if (!change.defined() || !change.is_floating_point()) continue;
      const c10::InferenceMode no_autograd;
      change = change.to(at::kFloat).sub(rollback_.values().saved(i).to(change.device()));
    }
    outcome.gradients = rollback_.new_gradients();
  }

 private:
  /// None if a hook or the user's own backward function would notice the pass.
  Tensors gradients_of(at::TensorList results, at::TensorList inputs,
                       const std::vector<Sizes>* shapes) {
    namespace autograd = torch::autograd;
    const auto edge_of = [](const at::Tensor& it) { return autograd::impl::gradient_edge(it); };
    autograd::edge_list roots;
    Tensors ones;
    for (size_t i = 0; i < results.size(); ++i) {
      if (!results[i].defined() || !results[i].grad_fn()) continue;
      const bool fits = shapes != nullptr && i < shapes->size() &&
                        std::ranges::equal((*shapes)[i], results[i].sizes(), std::less_equal());
      const at::Tensor part = fits ? leading_part(results[i], (*shapes)[i]) : results[i];
      roots.push_back(edge_of(part));
      ones.push_back(at::ones_like(part));
    }
    std::set<const autograd::Node*> starts;
    for (const at::Tensor& input : inputs) starts.insert(edge_of(input).function.get());
    bool plain = true;
    walk(roots, [&](autograd::Node& node) {
      if (starts.contains(&node) || node.num_outputs() == 0) return false;
      return plain &= is_torchs_own(node);
    });
    autograd::edge_list ends;
    for (const WeakTensor& weak : seen_.leaves) {
      const at::Tensor leaf(weak.lock());
      if (plain && leaf.defined() && leaf.requires_grad() && leaf.is_leaf() &&
          autograd::impl::hooks(leaf).empty()) {
        ends.push_back(edge_of(leaf));
      }
    }
    Tensors found;
    call_.frontend.unlocked([&] { found = differentiate(roots, ones, ends, false); });
    return found;
  }

  Call& call_;
  const Observation& seen_;
  SkippingPause pause_;
  c10::cuda::CUDAGuard device_;
  Rollback rollback_;
  std::shared_ptr<const std::vector<Toggle>> toggles_;
};

/// The inputs with no autograd history, so that a run on them cannot reach or change the caller's.
Tensors cut_loose(at::TensorList inputs) {
  Tensors loose;
  for (const at::Tensor& input : inputs) {
    loose.push_back(input.requires_grad() ? input.detach().requires_grad_().clone() : input);
  }
  return loose;
}

Outcome run_without_dropout(Call& call, const Observation& seen, const std::vector<Sizes>* shapes) {
  const Tensors inputs = cut_loose(call.inputs);
  SideRun side(call, inputs, seen);
  std::optional<c10::impl::IncludeDispatchKeyGuard> key;
  if (seen.drew) key.emplace(kNoDropoutKey);
  Outcome outcome = side.run(inputs, true, shapes);
  key.reset();
  side.add_state(outcome);
  return outcome;
}

std::vector<Sizes> shapes_of(at::TensorList tensors) {
  std::vector<Sizes> shapes;
  for (const at::Tensor& it : tensors) shapes.push_back(it.defined() ? it.sizes().vec() : Sizes());
  return shapes;
}

bool is_close(const at::Tensor& padded, const at::Tensor& plain, double tolerance) {
  if (!padded.defined() || !plain.defined()) return padded.defined() == plain.defined();
  if (padded.dtype() != plain.dtype() ||
      !std::ranges::equal(plain.sizes(), padded.sizes(), std::less_equal())) {
    return false;
  }
  const c10::InferenceMode no_autograd;
  const at::Tensor part = leading_part(padded, plain.sizes()).to(plain.device());
  if (!plain.is_floating_point() && !plain.is_complex()) {
    return part.ne(plain).sum().item<double>() <= kMostTipped * static_cast<double>(plain.numel());
  }
  return part.isfinite().equal(plain.isfinite()) &&
         distance(part, plain) <= tolerance * norm_of(plain);
}

/// A gradient that is zero but for rounding is close to nothing, and an optimizer may magnify it.
/// So of what has the shape of a weight, only most must be close.
bool has_close_state(const Outcome& padded, const Outcome& plain, const Observation& seen,
                     double tolerance) {
  std::set<Sizes> weights;
  for (const WeakTensor& leaf : seen.leaves) {
    if (seen.exclusive && !leaf.expired()) weights.insert(leaf._unsafe_get_target()->sizes().vec());
  }
  int margin = 0;
  for (const auto list : {&Outcome::changes, &Outcome::gradients}) {
    if ((padded.*list).size() != (plain.*list).size()) return false;
    for (size_t i = 0; i < (plain.*list).size(); ++i) {
      const at::Tensor& one = (padded.*list)[i];
      const at::Tensor& other = (plain.*list)[i];
      const at::Tensor& either = other.defined() ? other : one;
      // Bytes stand for memory whose type is not known.
      if (!either.defined() || either.scalar_type() == at::kByte) continue;
      const bool close = is_close(one, other, kUpdateSlack * tolerance);
      if (weights.contains(either.sizes().vec()) && is_finite(one)) {
        margin += close ? 1 : -1;
      } else if (!close) {
        return false;
      }
    }
  }
  return margin >= 0;
}

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericWrapper, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<without_dropout>());
}

void warm_up(PaddedCall& call, const Observation& seen) {
  const Tensors inputs = cut_loose(call.inputs);
  SideRun(call, inputs, seen).run(inputs, !seen.generalizes, nullptr);
}

Verdict observe_on_the_side(PaddedCall& call, const Observation& seen) {
  const SideRun side(call, call.inputs, seen);
  return observe(call, {.watch = seen.watch->is_current() ? seen.watch : nullptr});
}

std::optional<std::string> compare_padded(PaddedCall& call, const Padding& padding,
                                          const Observation& seen, Trims& trims) {
  Outcome plain;
  try {
    plain = run_without_dropout(call.user_call(), seen, nullptr);
  } catch (const std::exception& error) {
    if (call.frontend.is_interrupt(error)) throw;
    throw InvalidCall();
  }
  const std::vector<Sizes> shapes = shapes_of(plain.result.tensors);
  const Outcome padded = run_without_dropout(call, seen, &shapes);
  if (!padded.result.shape->equals(*plain.result.shape)) return "a number or a list in its result";
  if (!trims.learn(padding.sizes().given, shapes) ||
      !trims.learn(padding.sizes().padded, shapes_of(padded.result.tensors))) {
    return kUntrimmable;
  }
  const double tolerance = std::max(kLeastTolerance, kRoundings * seen.rounding);
  for (size_t i = 0; i < shapes.size(); ++i) {
    if (!is_close(padded.result.tensors[i], plain.result.tensors[i], tolerance)) {
      return "its results";
    }
  }
  if (plain.finite_gradients && !padded.finite_gradients) return "its gradients to NaN";
  if (!has_close_state(padded, plain, seen, tolerance)) return "the tensors that it updates";
  trims.compared(padding.sizes());
  return std::nullopt;
}

}  // namespace cudagraph_ext::detail
