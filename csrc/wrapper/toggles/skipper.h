#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <map>
#include <mutex>
#include <tuple>

#include "../../compat/saved_tensors.h"
#include "../../graph/wrapper_rules.h"
#include "../../trace/operator_facts.h"
#include "../../trace/trace.h"
#include "../call.h"
#include "../marked_memory.h"

namespace cudagraph_ext::detail {

/// While a thread includes this key, each outermost operator comes to a Skipper before all else.
constexpr c10::DispatchKey kSkippingKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

/// Follows one eager call, on its thread and on autograd's, and gives it the effect that its graph
/// would have with the same toggles. A disabled operator changes no tensor that exists. If it makes
/// one, that gets its true values, since an optimizer may be making its state; but as in a graph,
/// no enabled operator may read it.
class Skipper : public c10::DebugInfoBase {
 public:
  /// What the calls that are nested in one another have in common.
  struct Shared {
    std::mutex mutex;
    MarkedMemory made;     ///< By any operator.
    MarkedMemory missing;  ///< By disabled ones.
    MarkedMemory derived;  ///< Written by those whose dependents are disabled too.
    std::optional<SavedTensors> undo;
    std::string failure;
  };

  /// Without a call, it passes over nothing.
  Skipper() = default;
  Skipper(const Call& call, Monitor& monitor);
  /// This thread's, or null.
  static Skipper* current();

  void dispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack);
  void require_present(at::TensorList tensors, const std::string& reader);
  void require_enabled_launch();
  [[nodiscard]] bool skips_everything();

  [[nodiscard]] const WrapperRules* rules() const { return rules_; }
  [[nodiscard]] Shared& shared() const { return *shared_; }
  [[nodiscard]] bool has_matched(const Toggle& toggle) const { return matched_.contains(&toggle); }

 private:
  struct Operands;

  [[nodiscard]] Instruction describe(std::string name);
  /// The toggle that disables an operator, if any does. Hold the shared lock.
  const Toggle* find_disabling(const std::string& name);
  const Toggle* find_own(const Instruction& record);
  void run_enabled(const OperatorFacts& facts, const Operands& operands,
                   c10::function_ref<void()> run, torch::jit::Stack& stack);
  void run_disabled(const c10::OperatorHandle& op, const Operands& operands, const Toggle& toggle,
                    c10::function_ref<void()> run, torch::jit::Stack& stack);
  [[noreturn]] void fail(const std::string& cause);

  std::shared_ptr<const Toggles> toggles_;
  const WrapperRules* rules_ = nullptr;
  Monitor* monitor_ = nullptr;
  const std::string* region_ = nullptr;
  const void* first_node_ = nullptr;  ///< Of the backward pass in which the call was made, if any.
  Skipper* outer_ = nullptr;          ///< Another wrapper's.
  std::shared_ptr<Shared> shared_;
  ModulesBySequence modules_;
  std::map<std::tuple<std::string, std::string, std::string>, uint32_t> counts_;
  std::set<const Toggle*> matched_;
};

}  // namespace cudagraph_ext::detail
