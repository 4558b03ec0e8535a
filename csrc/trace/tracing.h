#pragma once

#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <memory>
#include <optional>

#include "tracer.h"

namespace cudagraph_ext::detail {

/// Runs a tracer on this thread until it is stopped or destroyed. A call under it does its own
/// autocast casts, and leaves none behind.
class Tracing {
 public:
  explicit Tracing(Frontend* frontend, Probe* probe = nullptr, bool share_casts = true);
  ~Tracing() { stop(); }
  Tracing(const Tracing&) = delete;
  Tracing& operator=(const Tracing&) = delete;

  void stop() noexcept;
  Tracer* operator->() const { return tracer_.get(); }
  Tracer& operator*() const { return *tracer_; }

 private:
  std::shared_ptr<Tracer> tracer_;
  bool cached_casts_;
  std::optional<c10::DebugInfoGuard> guard_;
  at::CallbackHandle callback_;
};

}  // namespace cudagraph_ext::detail
