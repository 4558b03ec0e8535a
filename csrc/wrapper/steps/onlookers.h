#pragma once

#include <ATen/record_function.h>

#include <memory>

#include "../../trace/tracer.h"
#include "../frontend.h"

namespace cudagraph_ext::detail {

/// A capture with stores puts tensors that have no values yet where other threads may find them.
/// From `hold_back` on and until this dies, after the launch, their operators on those wait. The
/// capture then finds that such a tensor is kept, and leaves it its memory.
class Onlookers {
 public:
  explicit Onlookers(Frontend& frontend) : frontend_(frontend) {}
  ~Onlookers();
  Onlookers(const Onlookers&) = delete;
  Onlookers& operator=(const Onlookers&) = delete;

  void hold_back(std::shared_ptr<Tracer> tracer);

 private:
  struct Held;

  static std::unique_ptr<at::ObserverContext> on_operator(const at::RecordFunction& event);

  Frontend& frontend_;
  std::shared_ptr<Held> held_;
  at::CallbackHandle callback_ = 0;
};

}  // namespace cudagraph_ext::detail
