#pragma once

#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "../plan/operator.h"
#include "footprint.h"
#include "frontend.h"
#include "operator_facts.h"
#include "reason.h"

namespace cudagraph_ext::detail {

/// An operator in progress, at any depth.
struct Step {
  const OperatorFacts& facts;
  const at::RecordFunction& event;
  Operator& outermost;
  bool is_outermost;
  bool uploads_constant;  ///< It copies to the GPU what every replay would copy.
};

/// A capture's side of the trace. It is called on the thread that runs the operator.
class Probe {
 public:
  virtual ~Probe() = default;
  virtual void before(const Step& step) = 0;
  virtual void after(const Step& step) = 0;
  virtual void before_backward() = 0;
  /// What comes next cannot be captured.
  virtual void on_objection() = 0;
};

/// The module that was running when autograd reached each sequence number.
using ModulesBySequence = std::map<uint64_t, std::string>;

/// Storage that operators allocated, in order, with autograd's sequence number when each began.
using Births = std::vector<std::pair<uint64_t, WeakStorage>>;

/// What a call did.
struct Trace {
  std::vector<Operator> operators;
  /// The operators outside backward passes, with their shapes and scalar arguments.
  uint64_t fingerprint = 0;
  uint64_t constants = 0;  ///< A hash of the constants that it uploaded.
  size_t launches = 0;     ///< Operators that did work on a GPU.
  std::optional<c10::DeviceIndex> device;
  std::optional<Reason> objection;  ///< The first.
  /// Whether an objection was about more than moving data between the GPU and the CPU.
  bool firm_objection = false;
  bool several_devices = false;
  bool ran_backward = false;
  bool rnn_dropout = false;
  std::unordered_set<uint64_t> spent_nodes;  ///< Autograd nodes that a backward pass has freed.
  ModulesBySequence modules;
  Births births;  ///< Only in a capture.
};

Reason several_devices_reason();
Reason upload_reason(const std::string& detail);

/// Observes the operators of one call, on its thread and on autograd's. Read `trace()` and
/// `footprint()` from the calling thread, while no backward pass runs.
class Tracer : public c10::DebugInfoBase {
 public:
  Tracer(Frontend* frontend, Probe* probe);
  /// The one that observes this thread.
  static Tracer* current();

  Trace& trace() { return trace_; }
  Footprint& footprint() { return footprint_; }
  Allocations& allocations() { return allocations_; }

  /// Called with the sequence number of each autograd node that is about to run.
  std::function<void(uint64_t)> on_backward_node;

  /// Notes why the call cannot be captured, with the module and line if the reason has none.
  void object(Reason reason, bool firm = true);

 private:
  friend class Tracing;
  struct Context;

  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& event);
  static void on_end(const at::RecordFunction& event, at::ObserverContext* context);
  void start_operator(Context& context, const at::RecordFunction& event);
  void end_operator(Context& context, const at::RecordFunction& event);
  void note_arguments(Context& context, const at::RecordFunction& event);
  void note_tensor(Context& context, const at::Tensor& tensor, Effect effect);
  void note_transfer(Context& context, const at::RecordFunction& event);
  bool is_constant_upload(const at::Tensor& target, const at::Tensor& source);
  void note_births(const Context& context);
  void note_backward_node(const at::RecordFunction& event);
  std::string module();

  Frontend* frontend_;
  Probe* probe_;
  const std::string* region_;
  std::weak_ptr<Tracer> self_;
  std::atomic<bool> stopped_ = false;
  std::atomic<bool> foreign_cpu_data_ = false;  ///< An unknown operator has written on the CPU.
  std::mutex mutex_;
  Allocations allocations_;
  Footprint footprint_;
  Trace trace_;
  std::string backward_module_;
};

/// Calls `visit` with each defined tensor in an operator's argument or result.
template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

}  // namespace cudagraph_ext::detail
