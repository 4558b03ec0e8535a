// The replay of a call that has call steps: launches and functions in turn.

#include <c10/core/GradMode.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "../../graph/options.h"
#include "../../graph/wrapper_rules.h"
#include "../../ir/printable.h"
#include "../captured_call.h"
#include "../observation.h"
#include "../time_account.h"
#include "../toggles/skipping.h"

namespace cudagraph_ext::detail {

namespace {

GraphError broken(const Call& call, const std::string& cause) {
  return GraphError(wrapper_called(call.rules->name()) + ": a function under cg.eager, " +
                    "or an optimizer's step, has " + cause + ". The call has ended there.");
}

}  // namespace

void CapturedCall::plan_steps() {
  if (steps.empty()) return;
  const auto& stops = recording().program.stops;
  auto stop = stops.end() - std::ssize(steps);
  Copies all;
  const auto placeholders = outputs.allocate(all);
  std::vector<size_t> shown;
  for (size_t i = 0; i < steps.size(); ++i, ++stop) {
    const size_t end = i + 1 < steps.size() ? steps[i + 1].first_argument : outputs.size();
    for (size_t output = steps[i].first_argument; output < end; ++output) {
      const auto* copy =
          std::ranges::find(all, outputs.placement(output).storage_data, &Copy::from);
      const size_t index = copy - all.begin();
      if (copy != all.end() && std::ranges::count(shown, index) == 0) shown.push_back(index);
    }
    steps[i].shown = shown;
    if (stop->node < source->size() || !steps[i].returned.empty()) launches = i + 2;
  }
}

// A function may keep what it is given and change it later, so all that it has seen goes both ways.
void CapturedCall::add_transfers(size_t step, at::TensorList tensors, const Copies& all,
                                 at::TensorList returned, Copies& gather, Copies& scatter) const {
  if (step == 0) gather.append(backups.begin(), backups.end());
  inputs.gather(tensors, gather);
  inputs.scatter(tensors, scatter);
  if (step > 0) {
    const CapturedStep& before = steps[step - 1];
    for (const size_t index : before.shown) gather.push_back(reversed(all[index]));
    for (size_t i = 0; i < before.returned.size(); ++i) {
      gather.push_back(returned.empty() ? Copy{before.returned[i], before.returned[i], 0}
                                        : Copy{returned[i].const_data_ptr(), before.returned[i],
                                               returned[i].nbytes()});
    }
  }
  if (step + 1 == launches) return scatter.append(all);
  for (const size_t index : steps[step].shown) scatter.push_back(all[index]);
}

Tensors CapturedCall::call_function(Call& call, const CapturedStep& step, at::TensorList built) {
  const at::TensorList arguments = built.slice(step.first_argument, step.arguments);
  const InputState layouts(arguments);
  std::optional<Result> result;
  try {
    const c10::AutoGradMode grad_mode(step.seen.grad_mode);
    const Stopwatch stopwatch;
    run_call_step(call, step.seen.module, step.seen.region,
                  [&] { result = call.invoke(*step.seen.function, arguments); });
    if (call.eager_time != nullptr) *call.eager_time += stopwatch.own_nanoseconds();
  } catch (const Refusal& refusal) {
    throw broken(call, "done what it did not before: the call " + refusal.reason.cause);
  }
  if (!layouts.holds(arguments)) throw broken(call, "changed an argument's layout or hooks");
  if (!step.seen.is_like_result(*result)) {
    throw broken(call,
                 "returned something else than before. It must return tensors of unchanging "
                 "shapes, or None");
  }
  if (watch->check(call) != Match::Holds) {
    throw broken(call,
                 "changed " + watch->difference().cause + ", which the rest of the call may read");
  }
  if (call.changed_arguments()) throw broken(call, "changed the call's arguments or state");
  // A retired pool is no obstacle: it bars only later calls.
  if (!recording().outside.holds()) {
    throw broken(call, "replaced or moved a tensor that the rest of the call may use");
  }
  return std::move(result->tensors);
}

Tensors CapturedCall::run_steps(Call& call, at::TensorList tensors) {
  // Between two launches the pool holds this call's tensors.
  if (launches > 1 && busy_.exchange(true)) throw PoolRetired();
  const auto release = c10::make_scope_exit([&] { busy_ = false; });
  const c10::cuda::CUDAGuard device(recording().pool->device());
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  Copies all;
  const Outputs::Storages storages = outputs.allocate(all);
  Tensors built;
  Tensors returned;
  bool has_final_gradients = false;  // A function has set them.
  for (size_t step = 0; step <= steps.size(); ++step) {
    if (step < launches) {
      if (step > 0 && !has_its_kernels()) {
        throw broken(call, "dropped the graph, an FFT plan or a kernel that the call still needs");
      }
      Copies gather;
      Copies scatter;
      add_transfers(step, tensors, all, returned, gather, scatter);
      call.frontend.unlocked(
          [&] { launcher->launch(gather, scatter, stream, launch_options(), step); });
    }
    if (step == 0) {
      built = publish(storages, tensors);
      mark_spent(built);
    }
    if (step == steps.size()) break;
    if (!has_final_gradients) gradients.before_call_step(step, built);
    const Tensors before = gradients.present();
    returned = call_function(call, steps[step], built);
    if (std::ranges::equal(before, gradients.present(), &at::Tensor::is_same)) continue;
    if (step + 1 < launches || gradients.change_after(step)) {
      throw broken(call, "replaced or dropped a .grad, which the rest of the call may use");
    }
    has_final_gradients = true;
  }
  if (!has_final_gradients) gradients.after_launch(built);
  built.resize(result_count);
  return built;
}

}  // namespace cudagraph_ext::detail
