#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "../capture/pool.h"
#include "../graph/graph.h"
#include "../graph/wrapper_rules.h"
#include "call.h"
#include "graphed_options.h"
#include "report.h"

namespace cudagraph_ext::detail {

/// A wrapper's options and books: its graphs, its memory, and what it has to tell the user.
/// Autograd nodes share it, as they may outlive the wrapper.
class WrapperContext {
 public:
  explicit WrapperContext(GraphedOptions given)
      : options(std::move(given)), rules(WrapperRules::make(name(), options.attributes)) {}

  /// Keeps a reason, and warns the first time that its cause comes up.
  void explain(Call& call, const Reason& reason);
  void raise_if_strict(const Reason& reason) const;
  void note(const std::string& text);
  void enter(const std::string& module, const std::shared_ptr<Graph>& graph);

  /// The live graphs, with their segments' modules.
  [[nodiscard]] std::vector<std::pair<std::string, std::shared_ptr<Graph>>> graphs() const;
  /// The bytes that `max_memory` still leaves on the current device. It may be negative.
  [[nodiscard]] int64_t room() const;
  [[nodiscard]] bool may_capture() const;

  /// The pool of the graphs that leave nothing alive, if there is one that can take another.
  [[nodiscard]] std::shared_ptr<Pool> shared_pool(c10::DeviceIndex device) const;
  void share(const std::shared_ptr<Pool>& pool);

  void fill(Report& report) const;
  void clear();
  [[nodiscard]] std::string name() const { return options.name.value_or("graphed"); }
  [[nodiscard]] std::string subject() const { return "wrapper '" + name() + "'"; }

  const GraphedOptions options;
  const std::shared_ptr<WrapperRules> rules;
  std::atomic<bool> frozen = false;

 private:
  mutable std::mutex mutex_;
  std::vector<std::pair<std::string, std::weak_ptr<Graph>>> graphs_;
  std::vector<std::weak_ptr<Pool>> shared_pools_;
  std::vector<Reason> reasons_;
  std::set<std::string> warned_;
  std::vector<std::string> notes_;
};

}  // namespace cudagraph_ext::detail
