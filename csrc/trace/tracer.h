#pragma once

#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "footprint.h"
#include "monitor.h"
#include "operator_facts.h"
#include "trace.h"

namespace cudagraph_ext::detail {

/// An operator in progress, at any depth.
struct RunningOperator {
  const OperatorFacts& facts;
  const at::RecordFunction& event;
  Instruction& own;
  Instruction& outermost;
  bool is_outermost;
  bool uploads_constant;  ///< It copies to the GPU what every replay would copy.

  /// Most inner operators only take views, and are not worth asking CUDA about.
  [[nodiscard]] bool counts_nodes() const { return is_outermost || !facts.delegates; }
};

/// A capture's side of the trace. It is called on the thread that runs the operator.
class Probe {
 public:
  virtual ~Probe() = default;
  virtual void before(const RunningOperator& op) = 0;
  virtual void after(const RunningOperator& op) = 0;
  virtual void before_backward() = 0;
  /// The call has made another stream the current one.
  virtual void on_stream_change() = 0;
  /// Whether it is a wrapper's, and in progress. The call is to act as it does in eager.
  [[nodiscard]] virtual bool is_hidden() const = 0;
  /// Runs what has been captured, and returns the bytes in `source`. Until `end_read`, the current
  /// stream is one on which an operator can read them too. Nothing is left of that run after it.
  /// With an empty `source` nothing runs, and the operator will read what happens to be there.
  virtual std::string begin_read(Extent source, std::span<const OutsideStorage> written) = 0;
  /// Unless the capture can be left: puts these bytes in `source`, which is the call's own, so that
  /// the call goes on as it is known to. Returns whether it has.
  virtual bool feign_read(Extent source, const std::string& bytes) = 0;
  virtual void end_read() = 0;
  /// What comes next cannot be captured.
  virtual void on_objection() = 0;
  /// How many nodes have been captured, as far as the current stream shows; nothing once the
  /// capture is over. If that is `at_least`, it also looks at all other streams.
  virtual std::optional<uint32_t> node_count(std::optional<uint32_t> at_least = std::nullopt) = 0;
  /// Every word in a node that may be an address, and those that must be if they point anywhere.
  virtual std::vector<uintptr_t> addresses(uint32_t node) = 0;
  virtual std::vector<uintptr_t> pointers(uint32_t node) = 0;
};

/// The reads that a trace takes for checks, and not for objections.
struct CheckedReads {
  /// If these are given, no others. Floating-point values are checked only then.
  const std::vector<Read>* expected = nullptr;
  /// If this is given, it is all that the call may have written before one.
  const std::vector<OutsideStorage>* undone = nullptr;
};

Reason several_devices_reason();
Reason upload_reason(const std::string& detail);
/// For an extension's function or operator that has added nothing to a capture.
Reason idle_reason(const std::string& name);

/// Observes the operators of one call, on its thread and on autograd's. Read `trace()` and
/// `footprint()` from the calling thread, while no backward pass runs.
class Tracer : public c10::DebugInfoBase {
 public:
  Tracer(Monitor* monitor, Probe* probe);
  /// The one that observes this thread.
  static Tracer* current();
  /// Whether this thread is inside a traced operator.
  static bool in_operator();

  /// A tracer that is kept beyond its call still hears of the blocks that are freed.
  std::shared_ptr<Tracer> share() { return self_.lock(); }
  Trace& trace() { return trace_; }
  Footprint& footprint() { return footprint_; }
  Allocations& allocations() { return allocations_; }

  /// Takes a capture's instructions and buffers out of the trace.
  [[nodiscard]] Program take_program();

  /// Called with the sequence number of each autograd node that is about to run.
  std::function<void(uint64_t)> on_backward_node;

  /// Without these, every read is an objection.
  std::optional<CheckedReads> checks;
  /// Whether the objection is only that a read was not as expected.
  [[nodiscard]] bool met_other_value() const { return met_other_value_; }
  /// Whether the `nonzero` that is starting is to read its size as a check.
  bool take_checked_size() { return std::exchange(checks_size_, false); }
  /// Says that the value of this thread's next read is of no concern to the rest of the call.
  void pass_over_read() { passes_over_read_ = true; }

  /// While it lives, what the call does is no part of the trace.
  class Pause {
   public:
    explicit Pause(Tracer& tracer) : tracer_(tracer) {
      tracer_.paused_ = true;
      tracer_.met_backward_ = false;
    }
    ~Pause() { tracer_.paused_ = false; }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;

    [[nodiscard]] bool met_backward() const { return tracer_.met_backward_; }

   private:
    Tracer& tracer_;
  };

  /// Notes why the call cannot be captured, with the module and line if the reason has none.
  void object(Reason reason);
  [[nodiscard]] bool captures() const { return probe_ != nullptr; }
  [[nodiscard]] bool hides_capture() const { return captures() && probe_->is_hidden(); }

  // What the monitor tells of work that is no operator. These are in tracer_launches.cpp.

  /// Bracket a native function that launches kernels. An extension's is given in `foreign`:
  /// it may do anything, and is trusted only if it adds to the capture.
  [[nodiscard]] uint32_t begin_launch(const NativeFunction* foreign);
  void end_launch(uint32_t first_node, const std::string& foreign);
  /// The call has taken the address of a plain tensor.
  void note_address(const at::Tensor& tensor);
  void note_stream(c10::Stream stream);
  void note_stream_change();
  void note_inner_toggles(std::shared_ptr<const std::atomic<bool>> toggled);
  /// Puts the nodes before `end` that no operator has claimed into an instruction without a name,
  /// which lasted `until` then, or until now.
  void claim_nodes(uint32_t end, std::optional<BufferLog::Moment> until = std::nullopt);

 private:
  friend class Tracing;
  struct Context;

  /// Also one that is paused or has stopped.
  static Tracer* innermost();
  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& event);
  static void on_end(const at::RecordFunction& event, at::ObserverContext* context);
  void start_operator(Context& context, const at::RecordFunction& event);
  void end_operator(Context& context, const at::RecordFunction& event);
  void note_arguments(Context& context, const at::RecordFunction& event);
  static void note_outside_call(const char* function, uintptr_t caller);
  void note_libraries(const OperatorFacts& facts, c10::ArrayRef<const c10::IValue> arguments);
  void note_tensor(Context& context, const at::Tensor& tensor, Effect effect);
  void note_transfer(Context& context, const at::RecordFunction& event);
  // In tracer_reads.cpp.
  void note_read(Context& context, const at::RecordFunction& event);
  [[nodiscard]] bool may_check(const Context& context) const;
  void end_read(Context& context);

  bool is_constant_upload(const at::Tensor& target, const at::Tensor& source);
  void note_view(const Context& context, const at::RecordFunction& event);
  void note_cast(const Context& context, const at::RecordFunction& event);
  void record_operands(Context& context, const at::RecordFunction& event);
  void record_results(Context& context, const at::RecordFunction& event);
  static void finish_inner(Context& context);
  void finish_operator(Context& context);
  void append(Instruction instruction, std::optional<BufferLog::Moment> until = std::nullopt);
  void note_addresses(Instruction& record);
  [[nodiscard]] uint32_t claimed() const;
  void note_births(const Context& context);
  void note_backward_node(const at::RecordFunction& event);
  std::string module();

  Monitor* monitor_;
  Probe* probe_;
  const std::string* region_;
  std::weak_ptr<Tracer> self_;
  std::atomic<bool> stopped_ = false;
  std::atomic<bool> foreign_cpu_data_ = false;  ///< An unknown operator has written on the CPU.
  std::atomic<bool> paused_ = false;
  std::atomic<bool> met_backward_ = false;
  bool passes_over_read_ = false;
  bool checks_size_ = false;
  bool met_other_value_ = false;
  std::atomic<int> open_launches_ = 0;
  std::mutex mutex_;
  BufferLog buffers_;
  Allocations allocations_;
  Footprint footprint_;
  Trace trace_;
  std::string backward_module_;
  std::vector<Extent> addressed_;  ///< Since the last launch.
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
