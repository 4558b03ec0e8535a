#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "../compat/extensions.h"
#include "../policy/cache_policy.h"
#include "../trace/tracer.h"
#include "audit.h"
#include "call.h"
#include "steps/call_step.h"

namespace cudagraph_ext::detail {

/// What an eager call showed of a call that can be captured.
struct Findings {
  std::shared_ptr<Watch> watch;
  std::optional<uint64_t> fingerprint;
  std::optional<uint64_t> constants;
  c10::DeviceIndex device = 0;
  std::vector<WeakTensor> leaves;       ///< The outside tensors that may have a `.grad`.
  std::vector<OutsideStorage> written;  ///< Outside memory that it writes.
  bool leaves_alive = false;  ///< Something that it allocated, beside its result, outlived it.
  bool needs_tape = false;
  bool reuses_weights = false;  ///< Some weight goes into several operators.
  bool foreign = false;         ///< It ran an extension's code, so its graph needs a trial.
  bool recomputes = false;      ///< A checkpoint in it saves the generator's place in the graph.
  bool holds_input = false;     ///< One of its inputs is also in the watched state.
  /// The watch knew its code beforehand, so it is sure to have changed no state.
  bool vetted = true;
  /// Its capture would take in other threads' calls, through side streams or the leaves' nodes.
  bool exclusive = false;
  std::vector<WeakTensor> used;  ///< For a trial: the outside tensors that operators used.
  Extensions extensions;

  std::vector<Read> reads;
  std::vector<OutsideStorage> undone;  ///< What a failed check must put back.
  Steps steps;
  bool stores = false;  ///< It changes its arguments, or state that counts among them.
  uint64_t arguments_after = 0;

  // What it says of the calls with other sizes.
  uint64_t pattern = 0;
  /// All its kernels are ATen's, and none is tuned or planned by the call before.
  bool generalizes = false;
  std::shared_ptr<const Outside> held;  ///< The watched tensors, as they were.
  bool drew = false;
  std::vector<at::Generator> generators;
  double rounding = 0;

  /// Whether a capture of it that goes wrong must be thrown away, and the call be repeated. What it
  /// has recorded by then may be no part of the eager call.
  [[nodiscard]] bool cannot_be_left() const { return foreign || holds_input || recomputes; }
};

struct Observation : Findings {
  explicit Observation(Findings findings = {}) : Findings(std::move(findings)) {}

  /// It is another signature's, so the capture must show that this call is of the same kind.
  bool presumed = false;

  // What later calls add.
  std::atomic<size_t> bytes = 0;  ///< The size of a pool that holds it, as far as is known.
  std::atomic<bool> backward_refused = false;
  std::atomic<bool> lends = true;  ///< No caller has held on to a gradient that was lent.
  /// What its callers do with its tape that one autograd node cannot follow, if anything.
  std::atomic<const char*> tape_cause = nullptr;
};

/// Why a signature is not captured, and what is done instead.
struct Fallback {
  FallbackKind kind = FallbackKind::Segments;
  std::optional<Reason> reason;
  std::string note;
  /// While this holds, another try would end the same way.
  std::shared_ptr<Watch> watch;
};

/// The call said nothing yet about the ones to come.
struct Unsettled {
  bool warming_up = false;
};

using Verdict = std::variant<std::shared_ptr<Observation>, Fallback, Unsettled>;

struct ObservationSettings {
  bool segment = false;
  /// Whether a call like it has run before, so that a change of state is no lazy set-up.
  bool warm = true;
  std::shared_ptr<Watch> watch{};  ///< One that holds and is current saves a walk over the state.
  bool backward = false;
};

/// Whether the call may be asked about CUDA. A forked child may call a wrapper on the CPU.
bool may_use_gpu(const Call& call);

std::optional<c10::Stream> current_stream(const Call& call);

/// Guards on these tensors, as they are now.
Outside guard_all(at::TensorList tensors, const Allocations& allocations);

/// Makes the call eagerly, under a trace.
Verdict observe(Call& call, ObservationSettings settings);

/// What may be expected of a call like an observed one but for its sizes. Null if its arguments
/// need an observation of their own.
std::shared_ptr<Observation> presume(const Observation& precedent, Call& call);

/// Which operators a call ran, and what it uploaded, whatever their number and sizes.
uint64_t pattern_of(const Trace& trace);

/// What a segment of this size does instead, if a graph would not pay.
std::optional<Fallback> judge_size(Tracer& tracer, size_t input_bytes, at::TensorList result);

}  // namespace cudagraph_ext::detail
