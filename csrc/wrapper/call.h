#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "../compat/tensors.h"
#include "../driver/copy.h"
#include "../trace/monitor.h"
#include "../trace/reason.h"
#include "frontend.h"
#include "signature.h"

namespace cudagraph_ext::detail {

class Call;
class Invocation;
class WrapperRules;
struct Toggle;

constexpr const char* kNoGpuNote = "Calls that use no GPU are passed to the target.";
constexpr const char* kTransformNote =
    "It stepped aside under a dispatch mode, a transform or a tracer.";

enum class Match : uint8_t {
  Holds,
  Differs,  ///< A value is another, and may be this one again.
  Gone,     ///< An object was replaced; the watch is of no more use.
};

/// The state beside its arguments that a call reads, as it was at one moment. Threads may check
/// one watch at the same time.
class Watch {
 public:
  virtual ~Watch() = default;
  virtual Match check(Call& call) = 0;
  /// Names what the last failed check found changed, such as "self.count". `cause` holds the name.
  virtual Reason difference() = 0;
  /// The tensors in that state. They are guarded even if no operator is seen to use them.
  virtual std::vector<at::Tensor> tensors() = 0;
  /// Why a call with this state must not be captured, if it must not.
  virtual std::optional<Reason> objection() { return std::nullopt; }
  /// The same for a call of this kind whose inputs are copied, as a graph's are.
  virtual std::optional<Reason> objection_to_copies(at::TensorList /*inputs*/) {
    return std::nullopt;
  }
  /// Whether the state asks for more eager calls before a capture.
  virtual bool warming_up() { return false; }
  /// Whether no call at all can match it any more.
  virtual bool expired() { return false; }
  /// For one that holds: whether a new watch would be no other, so that it can serve a call with
  /// other arguments.
  virtual bool is_current() { return true; }
  /// Whether the code may look at gradients without running an operator on them.
  virtual bool reads_gradients() { return false; }
  /// Whether the user's own code does, which may then do anything with the news that one is None.
  virtual bool asks_for_gradients() { return false; }
};

/// The way into a result: at each level, which of how many items.
using ResultPlace = std::vector<std::pair<size_t, size_t>>;

/// What activation checkpoints keep in a tape.
struct SavedCheckpoints {
  Tensors rng_states;  ///< Of the GPU's generator.
  /// Drops what a backward pass has recomputed and not used, which otherwise goes with the tape.
  std::function<void()> forget_pass;
  bool reusable = true;  ///< They can serve more than one backward pass.
};

/// A monitor that also notes what a replay would skip.
class EffectMonitor : public Monitor {
 public:
  /// Called before the followed code does something that a graph cannot hold.
  std::function<void(Reason)> on_objection;

  /// Called in place of a function that replays call for real. Without it, the function just runs.
  std::function<void(Invocation&)> on_call_step;
  /// Called before a read whose value goes nowhere but to this place in the result, or without one
  /// into a call step's arguments. Returns whether the read is to have no check.
  std::function<bool(const at::Tensor&, std::optional<ResultPlace>)> on_passed_read;

  /// Stops following once the call has returned. It may still object.
  virtual void finish() {}
  /// Whether any of the frontend's own code ran.
  [[nodiscard]] virtual bool ran_code() const { return true; }
  /// Names another tool that runs the call and that the wrapper must leave alone, if any does.
  [[nodiscard]] virtual const char* aside() const { return nullptr; }
  /// Whether the call ran code that the watches made before it do not cover.
  [[nodiscard]] virtual bool found_new_code() const { return false; }
  /// Whether the call left out work because its nodes are disabled, so that the trace lacks that.
  [[nodiscard]] virtual bool left_out_work() const { return false; }
  /// Whether the call is native code that nothing can look into, and that answers for all its
  /// state.
  [[nodiscard]] virtual bool is_native() const { return false; }
  /// Whether the call set something up, such as by compiling, and so says little about the next.
  [[nodiscard]] virtual bool disturbed() const { return false; }
  /// Whether the call ran a compiler's code, which may be made anew for other sizes.
  [[nodiscard]] virtual bool specializes() const { return true; }
  /// Whether code outside torch may have kept the address of a tensor.
  [[nodiscard]] virtual bool exposed_memory() const { return is_native(); }
  /// Whether the call left a tape that reruns the user's code, as checkpointing does.
  [[nodiscard]] virtual bool recomputes() const { return false; }
  [[nodiscard]] virtual SavedCheckpoints checkpoints() const { return {}; }
};

/// A result with its tensors taken out. Only the frontend that made it looks inside.
struct ResultShape {
  virtual ~ResultShape() = default;
  /// Whether another of the same frontend has this structure and these plain values.
  [[nodiscard]] virtual bool equals(const ResultShape& other) const = 0;
};

struct Result {
  std::shared_ptr<const ResultShape> shape;
  Tensors tensors;
};

/// One of a call's arguments, as its user would speak of it.
struct Argument {
  std::optional<int64_t> position;
  std::string name;             ///< Empty if it has none.
  std::optional<size_t> input;  ///< If it is a tensor.
  std::string type;             ///< If it is neither a tensor nor none.
};

/// A number or a pointer that a call could pass to a native function, and where it is.
struct NamedWord {
  uintptr_t word = 0;
  std::string name;
};

/// Thrown by a frontend that cannot take a value apart, and inside the engine.
struct Refusal {
  Reason reason;
};

/// A call step that a followed call has come to.
class Invocation {
 public:
  virtual ~Invocation() = default;

  /// The function with its arguments. `watch` knows the objects that existed before the call.
  /// Throws Refusal if a replay could not make the same invocation.
  virtual Result take_apart(Watch& watch) = 0;
  /// Runs it, unfollowed.
  virtual void run() = 0;
  /// Throws Refusal for anything but tensors, nothing, and containers of those.
  virtual Result result() = 0;
  virtual void set_result(const ResultShape& shape, at::TensorList tensors) = 0;
};

/// One call as a frontend (Python, TorchScript, a C++ callable) presents it to the engine. The
/// frontend fills `signature` with the arguments' structure and plain values, and `inputs` with
/// their tensors; the engine adds the rest. The result stays in the call.
class Call {
 public:
  explicit Call(Frontend& frontend) : frontend(frontend) {}
  virtual ~Call() = default;

  Frontend& frontend;
  Signature signature;
  Tensors inputs;
  const char* aside = nullptr;    ///< Why the wrapper must step aside, if the frontend knows.
  std::optional<Reason> refusal;  ///< Why the arguments could not be taken apart.
  /// Null unless the wrapper has disabled nodes; see `run_eagerly`.
  std::shared_ptr<const std::vector<Toggle>> toggles;
  WrapperRules* rules = nullptr;
  std::atomic<int64_t>* eager_time = nullptr;  ///< Its wrapper's, for the time of call steps.
  /// Copies into graph memory that come before its first node, beside those of `inputs`.
  std::vector<Copy> refills;
  /// Whether it stands for `user_call()` with padded inputs, so that only a replay's result is of
  /// use.
  bool padded = false;

  /// Runs the target on the caller's arguments.
  virtual void run() = 0;
  /// Runs it on arguments like the caller's that hold `tensors` in place of `inputs`.
  virtual void run_with(at::TensorList tensors) = 0;
  /// After a `run_with` that stays the call's only run: gives the caller's arguments what was done
  /// to their copies, and puts them and `inputs` wherever those or the tensors have been kept.
  virtual void put_back_arguments() {}
  /// Runs a target that cannot be captured whole, after listing its segments anew if that is asked
  /// for. Returns whether any of them was called.
  virtual bool run_segments(bool /*list_anew*/) {
    run();
    return false;
  }
  [[nodiscard]] virtual std::vector<Argument> arguments() { return {}; }
  /// Those among its arguments and in its state, for a frontend whose monitors tell of extensions.
  [[nodiscard]] virtual std::vector<NamedWord> words(Watch& /*watch*/) { return {}; }
  /// Whether the last run changed a container among the arguments that it was given.
  virtual bool changed_arguments() = 0;

  // Stores. A frontend may take state that calls replace for more arguments, and changes to its
  // arguments for a part of the result.
  bool has_stores = false;
  bool shares_state = false;  ///< Some of that state is not the caller's, and other threads see it.
  uint64_t arguments_after = 0;  ///< A hash of their structure, as of `changed_arguments`.
  /// After an eager run: finds such state, from what has changed since `before` was made. Returns
  /// whether later calls have it as arguments.
  virtual bool learn_stores(Watch& /*before*/) { return false; }
  /// Whether `set_result` can change the arguments, none of which `watch` reaches in another way.
  virtual bool can_store(Watch& /*watch*/) { return false; }
  /// Before a capture: keeps other threads' calls from the state that `run_with` swaps, until this
  /// call is over. Returns false if one is using it.
  virtual bool claim_state() { return true; }

  /// Takes the result apart and drops it. `watch` knows the objects that existed before the call.
  /// Throws Refusal, and keeps the result, if it could not be put together again.
  virtual Result take_result(Watch& watch) = 0;
  virtual void set_result(const ResultShape& shape, at::TensorList tensors) = 0;
  /// The tensors in the result, which stays. Throws Refusal where `take_result` would.
  virtual Tensors result_tensors(Watch& watch) = 0;
  /// The same for any result, as far as they can be found.
  virtual Tensors peek_result() = 0;

  // A frontend needs these two if its monitors tell of call steps and passed reads.
  /// Runs what an `Invocation` was taken apart into, and answers as its `result`. Also throws
  /// Refusal if the function has changed a container that it was given.
  virtual Result invoke(const ResultShape& /*function*/, at::TensorList /*tensors*/) { return {}; }
  /// Has the number at this place of the result be read from `tensor` whenever the result is put
  /// together. Throws Refusal if there is none.
  virtual void return_read(const ResultPlace& /*place*/, const at::Tensor& /*tensor*/) {}

  virtual std::shared_ptr<Watch> watch() = 0;
  virtual std::unique_ptr<EffectMonitor> make_monitor() = 0;
  /// A monitor that only names modules and launches, and learns nothing.
  virtual std::unique_ptr<EffectMonitor> make_name_monitor() { return make_monitor(); }
  /// The same call, for use after this one has returned and on any thread. A frontend that gives
  /// none has its calls with gradients run eagerly.
  virtual std::shared_ptr<Call> keep() { return nullptr; }
  /// The call that a watch is checked against; a backward pass gives its forward call.
  virtual Call& user_call() { return *this; }
};

}  // namespace cudagraph_ext::detail
