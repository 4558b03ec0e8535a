#include "tracing.h"

#include <ATen/autocast_mode.h>

#include "../compat/versions.h"

namespace cudagraph_ext::detail {
namespace {

/// The cache's lock may be held by a thread that is waiting for the interpreter.
void drop_autocast_casts(Monitor* monitor) {
  if (!casts_outlive_call()) return;
  monitor == nullptr ? at::autocast::clear_cache() : monitor->unlocked(at::autocast::clear_cache);
}

}  // namespace

Tracing::Tracing(Monitor* monitor, Probe* probe, CastMode casts)
    : tracer_(std::make_shared<Tracer>(monitor, probe)),
      cached_casts_(at::autocast::is_autocast_cache_enabled()) {
  if (!c10::GradMode::is_enabled()) casts = CastMode::Uncached;
  if (casts == CastMode::Uncached || casts == CastMode::Private) {
    if (monitor == nullptr || monitor->tolerates_uncached_casts()) {
      at::autocast::set_autocast_cache_enabled(false);
    } else {
      casts = probe == nullptr ? CastMode::Untouched : CastMode::Emptied;
    }
  }
  if (casts == CastMode::Private) tracer_->trace().casts.emplace();
  empties_cache_ = casts == CastMode::Emptied;
  if (empties_cache_) drop_autocast_casts(monitor);
  tracer_->self_ = tracer_;
  guard_.emplace(compat::tracer_kind(), tracer_);
  callback_ = at::addThreadLocalCallback(
      at::RecordFunctionCallback(Tracer::on_start, Tracer::on_end)
          .needsInputs(true)
          .needsOutputs(true)
          .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION,
                   at::RecordScope::USER_SCOPE}));
}

void Tracing::stop() noexcept {
  if (tracer_->stopped_.exchange(true)) return;
  at::removeCallback(callback_);
  guard_.reset();
  if (empties_cache_) drop_autocast_casts(tracer_->monitor_);
  at::autocast::set_autocast_cache_enabled(cached_casts_);
}

}  // namespace cudagraph_ext::detail
