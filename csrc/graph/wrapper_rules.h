#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "editor.h"
#include "registry.h"

namespace cudagraph_ext::detail {

/// One of a wrapper's toggles. Of those that match a node, the last one counts.
struct Toggle {
  std::shared_ptr<const Selector> selector;
  bool enabled = true;
  bool forced = false;
  bool needs_graph = false;  ///< It takes more to follow it than passing over whole operators.
  bool in_backward = false;  ///< It matches nodes of a backward graph.
};

using Toggles = std::vector<Toggle>;

/// A wrapper's toggles and attributes, which hold for all of its graphs, present and future.
/// Threads may share it.
class WrapperRules : public std::enable_shared_from_this<WrapperRules> {
 public:
  static std::shared_ptr<WrapperRules> make(
      std::string name, std::span<const std::pair<NodeFilter, KernelNodeAttribute>> attributes);
  /// Those of the newest wrapper with this name, unless a graph made by hand has taken it since.
  static std::shared_ptr<WrapperRules> find(const std::string& name);
  ~WrapperRules();
  WrapperRules(const WrapperRules&) = delete;
  WrapperRules& operator=(const WrapperRules&) = delete;

  [[nodiscard]] const std::string& name() const { return name_; }

  /// These change all graphs or none, and return the number of nodes. `origin` is the graph on
  /// which the user has set it, if any; then only its nodes are counted.
  size_t set_enabled(std::shared_ptr<const Selector> selector, bool enabled, bool force,
                     Editor* origin);
  size_t set_attribute(AttributeRule rule, Editor* origin);

  /// A new graph with the attributes. A priority out of range throws `std::invalid_argument`.
  [[nodiscard]] Registry::View make_graph(std::string name,
                                          std::shared_ptr<const CapturedGraph> captured,
                                          LaunchPlan plan);
  /// Gives a new graph the toggles, and all changes from now on. Throws GraphError if it cannot
  /// take them.
  void attach(const std::shared_ptr<Graph>& graph);
  [[nodiscard]] std::vector<std::shared_ptr<Graph>> graphs() const;
  /// Brings them all to their final form.
  void settle() const;
  /// Why kernels of theirs could not be fused: a few sentences, each once.
  [[nodiscard]] std::vector<std::string> fusion_notes() const;

  /// Null while nothing is disabled, which costs no lock.
  [[nodiscard]] std::shared_ptr<const Toggles> toggles() const;
  [[nodiscard]] const std::shared_ptr<std::atomic<bool>>& toggled() const { return toggled_; }

  /// Some of the wrapper's work is in no graph, so a rule that matches none may be meant for that.
  void note_fallback() { falls_back_ = true; }
  /// Whether an eager call has run to its end under this toggle.
  [[nodiscard]] bool is_proven(const Toggle& toggle) const;
  /// Notes such a call. Returns true the first time, if nothing has ever matched the toggle.
  bool prove(const Toggle& toggle, bool matched);

 private:
  struct History {
    bool matched = false;
    bool proven = false;
  };

  explicit WrapperRules(std::string name) : name_(std::move(name)) {}
  [[nodiscard]] std::vector<std::shared_ptr<Graph>> captured_graphs() const;
  void require_match(std::span<const std::shared_ptr<Graph>> graphs,
                     const Selector& selector) const;
  void note_reach(Toggle& toggle, Editor& graph);
  void publish(Toggles toggles);

  const std::string name_;
  const std::chrono::system_clock::time_point created_at_ = std::chrono::system_clock::now();
  const std::shared_ptr<std::atomic<bool>> toggled_ = std::make_shared<std::atomic<bool>>();
  std::atomic<bool> falls_back_ = false;

  mutable std::mutex mutex_;  ///< Taken before a graph's.
  std::vector<std::weak_ptr<Graph>> graphs_;
  std::shared_ptr<const Toggles> toggles_ = std::make_shared<Toggles>();
  std::vector<AttributeRule> attributes_;  ///< Those of the options come first.
  size_t from_options_ = 0;
  std::map<std::string, History> history_;  ///< By a selector's key.
};

}  // namespace cudagraph_ext::detail
