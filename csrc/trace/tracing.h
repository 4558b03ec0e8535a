#pragma once

#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <memory>
#include <optional>

#include "tracer.h"

namespace cudagraph_ext::detail {

/// Runs a tracer on this thread until it is stopped or destroyed.
class Tracing {
 public:
  /// `casts` is for a call that may need gradients; any other has `Uncached`.
  explicit Tracing(Monitor* monitor, Probe* probe = nullptr, CastMode casts = CastMode::Untouched);
  ~Tracing() { stop(); }
  Tracing(const Tracing&) = delete;
  Tracing& operator=(const Tracing&) = delete;

  void stop() noexcept;
  Tracer* operator->() const { return tracer_.get(); }
  Tracer& operator*() const { return *tracer_; }

 private:
  std::shared_ptr<Tracer> tracer_;
  bool cached_casts_;
  bool empties_cache_;
  std::optional<c10::DebugInfoGuard> guard_;
  at::CallbackHandle callback_;
};

}  // namespace cudagraph_ext::detail
