// What a dispatch does so that a padded call may be replayed. Where one of these fails, the call
// has yet to be made, unpadded.

#include "../../ir/printable.h"
#include "../dispatch.h"
#include "side_runs.h"

namespace cudagraph_ext::detail {

void Dispatch::stop_padding(const std::string& cause) {
  context_->padder.exclude_shape_group(call_.signature);
  {
    const std::lock_guard lock(cache_.mutex);
    cache_.remove_shape_group(*entry_->group, dropped_);
  }
  context_->explain(call_, because("is no longer padded, since " + cause,
                                   "Mask the padding out wherever the call mixes positions, and "
                                   "give each argument its `value`, such as -100 for labels."));
}

/// An error may be about this size alone, as one beyond a model's longest is.
bool Dispatch::on_the_side(const Observation& seen, c10::function_ref<void()> work) {
  work_ = std::max(work_, event::Took::Work::Examination);
  std::string failure;
  try {
    const Gate::Inside inside = enter_gate();
    work();
    return seen.watch->check(call_) == Match::Holds;
  } catch (const InvalidCall&) {
    return false;
  } catch (const Refusal& refusal) {
    failure = "it " + refusal.reason.cause;
  } catch (const std::exception& error) {
    if (call_.frontend.is_interrupt(error)) throw;
    failure = first_line(error.what());
  }
  context_->padder.exclude(call_.signature);
  context_->explain(call_, because("fails at some padded sizes, and runs unpadded there",
                                   "Pad all arguments that have the dimension, and end `sizes` "
                                   "at the model's limit."));
  context_->diagnostics.note("A padded call failed: " + failure);
  return false;
}

void Dispatch::share_trims(Family& family, Trims trims) {
  padding_->trims = std::make_shared<const Trims>(std::move(trims));
  const std::lock_guard lock(cache_.mutex);
  family.trims = padding_->trims;
}

bool Dispatch::trusts_padding(Family& family, const Observation& seen) {
  {
    const std::lock_guard lock(cache_.mutex);
    padding_->trims = family.trims;
  }
  if (padding_->trims->covers(padding_->sizes())) return true;
  Trims trims = *padding_->trims;
  std::optional<std::string> changed;
  const auto compare = [&] { changed = compare_padded(padded_call(), *padding_, seen, trims); };
  const bool ran = on_the_side(seen, compare);
  if (changed) stop_padding("padding changes " + *changed);
  if (!ran || changed) return false;
  share_trims(family, std::move(trims));
  return true;
}

bool Dispatch::prepare_padded(const Observation& seen) {
  const auto before = work_;
  if (!trusts_padding(*family_, seen)) return false;
  // A comparison has run it already, but for dropout.
  const bool warm = work_ != before && !seen.drew;
  return warm || on_the_side(seen, [&] { warm_up(padded_call(), seen); });
}

std::shared_ptr<Observation> Dispatch::observe_padded(const Observation& precedent) {
  Verdict verdict = Unsettled{};
  if (prepare_padded(precedent)) {
    on_the_side(precedent, [&] { verdict = observe_on_the_side(padded_call(), precedent); });
  }
  if (std::holds_alternative<Fallback>(verdict)) context_->padder.exclude(call_.signature);
  auto* seen = std::get_if<std::shared_ptr<Observation>>(&verdict);
  const std::lock_guard lock(cache_.mutex);
  advance(event::Observed{});
  if (seen == nullptr || !(*seen)->vetted || !(*seen)->steps.empty()) return nullptr;
  cache_.add(*entry_, {*seen, family_, nullptr, nullptr}, dropped_);
  return *seen;
}

bool Dispatch::can_trim(const CapturedCall& captured) {
  std::vector<Sizes> shapes;
  bool aliases = false;
  for (size_t i = 0; i < captured.result_count; ++i) {
    const auto& sizes = captured.outputs.placement(i).sizes;
    shapes.emplace_back(sizes.begin(), sizes.end());
    const auto input = captured.outputs.viewed_input(i);
    aliases |= input && padding_->pads(*input);
  }
  for (const Inputs::Span& span : captured.inputs.spans()) {
    aliases |= span.written && padding_->pads(span.leader);
  }
  Trims trims = *padding_->trims;
  if (aliases || !trims.learn(padding_->sizes().padded, shapes)) {
    stop_padding(aliases ? "it changes a padded argument in place, or returns a view of one"
                         : std::string("padding changes ") + kUntrimmable);
    return false;
  }
  share_trims(*family_, std::move(trims));
  return true;
}

PaddedCall& Dispatch::padded_call() {
  if (!padded_call_) padded_call_ = std::make_unique<PaddedCall>(call_, *padding_);
  return *padded_call_;
}

/// A backward pass needs the padded inputs, so for a pair they are made outside its graph.
void Dispatch::launch_padded(const Variant& variant) {
  CapturedCall& captured = *variant.captured;
  if (variant.pair) {
    return padded_call().set_result(*captured.shape, variant.pair->forward(padded_call()));
  }
  call_.set_result(*captured.shape,
                   captured.run(call_, padding_->inputs_for_launch(), nullptr, padding_));
}

}  // namespace cudagraph_ext::detail
