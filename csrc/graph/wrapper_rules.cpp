#include "wrapper_rules.h"

#include <algorithm>

#include "../capture/disposal.h"
#include "../capture/recording.h"
#include "../trace/tracer.h"
#include "graph_state.h"
#include "options.h"
#include "registry.h"
#include "spelling.h"

namespace cudagraph_ext::detail {
namespace {

struct Table {
  std::mutex mutex;
  std::multimap<std::string, std::weak_ptr<WrapperRules>> by_name;  ///< Oldest first.
};

Table& table() {
  static auto& instance = *new Table;
  return instance;
}

void object_if_traced(const std::string& name) {
  if (Tracer* tracer = Tracer::current()) {
    tracer->object(because("changes the nodes of the wrapper '" + name + "'",
                           "Do that outside the wrapped call."));
  }
}

bool selects_operators(const Selector& selector) {
  return selector.identity ? selector.identity->parts == 1
                           : !selector.filter.kind && !selector.filter.kernel;
}

}  // namespace

std::shared_ptr<WrapperRules> WrapperRules::make(
    std::string name, std::span<const std::pair<NodeFilter, KernelNodeAttribute>> attributes) {
  std::shared_ptr<WrapperRules> rules(new WrapperRules(std::move(name)));
  for (const auto& [filter, value] : attributes) {
    rules->attributes_.push_back({Selector::make(filter), value, /*skip_unsupported=*/true});
  }
  rules->from_options_ = attributes.size();
  const std::lock_guard lock(table().mutex);
  table().by_name.emplace(rules->name_, rules);
  return rules;
}

std::shared_ptr<WrapperRules> WrapperRules::find(const std::string& name) {
  std::shared_ptr<WrapperRules> rules;
  {
    const std::lock_guard lock(table().mutex);
    auto [first, last] = table().by_name.equal_range(name);
    while (!rules && last != first) rules = (--last)->second.lock();
  }
  const std::shared_ptr<Graph> graph = rules ? Registry::find(name) : nullptr;
  const bool hidden = graph && !Engine::state(*graph).has_rules() &&
                      graph->statistics().created_at > rules->created_at_;
  return hidden ? nullptr : rules;
}

WrapperRules::~WrapperRules() {
  const std::lock_guard lock(table().mutex);
  auto [entry, last] = table().by_name.equal_range(name_);
  while (entry != last) {
    entry = entry->second.expired() ? table().by_name.erase(entry) : std::next(entry);
  }
}

std::vector<std::shared_ptr<Graph>> WrapperRules::captured_graphs() const {
  std::vector<std::shared_ptr<Graph>> graphs;
  for (const auto& weak : graphs_) {
    if (auto graph = weak.lock(); graph && graph->captured()) graphs.push_back(std::move(graph));
  }
  return graphs;
}

std::vector<std::shared_ptr<Graph>> WrapperRules::graphs() const {
  const DisposalPause pause;
  const std::lock_guard lock(mutex_);
  return captured_graphs();
}

void WrapperRules::require_match(std::span<const std::shared_ptr<Graph>> graphs,
                                 const Selector& selector) const {
  const auto known = history_.find(selector.key);
  if (graphs.empty() || falls_back_ || (known != history_.end() && known->second.matched)) return;
  throw GraphError("wrapper " + in_quotes(name_) + ": cannot change an empty selection: " +
                   Engine::state(*graphs[0]).catalog()->explain_empty(selector));
}

void WrapperRules::note_reach(Toggle& toggle, GraphState& graph) {
  const Catalog& catalog = graph.adopted();
  const Indices nodes = catalog.select(*toggle.selector);
  if (nodes->empty()) return;
  history_[toggle.selector->key].matched = true;
  toggle.in_backward |= catalog.recording().backward;
  toggle.needs_graph |= !toggle.enabled && std::ranges::any_of(*nodes, [&](uint32_t node) {
    return catalog.operator_of(node).name.empty();
  });
}

void WrapperRules::publish(Toggles toggles) {
  // Everything is enabled until the first toggle that says otherwise.
  toggles.erase(toggles.begin(), std::ranges::find(toggles, false, &Toggle::enabled));
  *toggled_ = !toggles.empty();
  toggles_ = std::make_shared<const Toggles>(std::move(toggles));
}

size_t WrapperRules::set_enabled(std::shared_ptr<const Selector> selector, bool enabled, bool force,
                                 GraphState* origin) {
  object_if_traced(name_);
  if (origin != nullptr) selector = origin->portable(std::move(selector));
  const DisposalPause pause;
  const std::lock_guard lock(mutex_);
  const auto graphs = captured_graphs();
  Toggle toggle{selector, enabled, force, !selects_operators(*selector)};
  size_t count = 0;
  for (const auto& graph : graphs) {
    GraphState& state = Engine::state(*graph);
    const size_t nodes = state.check_toggle(*selector, enabled, force);
    count += origin == nullptr || origin == &state ? nodes : 0;
    note_reach(toggle, state);
  }
  if (count == 0 && origin == nullptr) require_match(graphs, *selector);
  for (const auto& graph : graphs) Engine::state(*graph).apply_toggle(selector, enabled);

  Toggles toggles = *toggles_;
  const bool covers_all = selector->filter == NodeFilter();
  std::erase_if(toggles, [&](const Toggle& earlier) {
    return covers_all || earlier.selector->key == selector->key;
  });
  toggles.push_back(std::move(toggle));
  publish(std::move(toggles));
  return count;
}

size_t WrapperRules::set_attribute(AttributeRule rule, GraphState* origin) {
  object_if_traced(name_);
  if (origin != nullptr) rule.selector = origin->portable(std::move(rule.selector));
  if (rule.value.attribute() == AttributeKind::PRIORITY && origin == nullptr) {
    check_priority("wrapper " + in_quotes(name_) + ": a priority", rule.value.int_value(),
                   std::nullopt);
  }
  const DisposalPause pause;
  const std::lock_guard lock(mutex_);
  const auto graphs = captured_graphs();
  std::vector<GraphState*> matching;
  for (const auto& graph : graphs) {
    GraphState& state = Engine::state(*graph);
    if (!state.adopted().select(*rule.selector)->empty()) matching.push_back(&state);
  }
  if (matching.empty() && origin == nullptr) require_match(graphs, *rule.selector);

  // Only the first may refuse it. The others' kernels may be of other shapes.
  GraphState* first = origin != nullptr || matching.empty() ? origin : matching[0];
  size_t count = first != nullptr ? first->apply_attribute(rule) : 0;
  rule.skip_unsupported = true;
  for (GraphState* state : matching) {
    const size_t more = state == first ? 0 : state->apply_attribute(rule);
    count += origin == nullptr ? more : 0;
  }
  const auto replaced = [&](const AttributeRule& earlier) {
    return earlier.selector->key == rule.selector->key &&
           earlier.value.attribute() == rule.value.attribute();
  };
  const auto set_by_hand = attributes_.begin() + static_cast<ptrdiff_t>(from_options_);
  attributes_.erase(std::remove_if(set_by_hand, attributes_.end(), replaced), attributes_.end());
  attributes_.push_back(std::move(rule));
  return count;
}

std::vector<AttributeRule> WrapperRules::attributes() const {
  const std::lock_guard lock(mutex_);
  return attributes_;
}

void WrapperRules::attach(const std::shared_ptr<Graph>& graph) {
  const DisposalPause pause;
  const std::lock_guard lock(mutex_);
  GraphState& state = Engine::state(*graph);
  Toggles toggles = *toggles_;
  for (Toggle& toggle : toggles) {
    state.check_toggle(*toggle.selector, toggle.enabled, /*force=*/true);
    state.apply_toggle(toggle.selector, toggle.enabled);
    note_reach(toggle, state);
  }
  if (std::ranges::none_of(toggles, &Toggle::forced)) state.require_fed();
  publish(std::move(toggles));
  state.catch_up(attributes_);
  std::erase_if(graphs_, [](const auto& weak) { return weak.expired(); });
  graphs_.push_back(graph);
}

std::shared_ptr<const Toggles> WrapperRules::toggles() const {
  if (!*toggled_) return nullptr;
  const std::lock_guard lock(mutex_);
  return toggles_->empty() ? nullptr : toggles_;
}

bool WrapperRules::is_proven(const Toggle& toggle) const {
  const std::lock_guard lock(mutex_);
  const auto known = history_.find(toggle.selector->key);
  return known != history_.end() && known->second.proven;
}

bool WrapperRules::prove(const Toggle& toggle, bool matched) {
  const std::lock_guard lock(mutex_);
  History& history = history_[toggle.selector->key];
  history.matched |= matched;
  return !std::exchange(history.proven, true) && !history.matched;
}

}  // namespace cudagraph_ext::detail
