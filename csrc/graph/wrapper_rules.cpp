#include "wrapper_rules.h"

#include <algorithm>

#include "../capture/disposal.h"
#include "../capture/recording.h"
#include "../trace/tracer.h"
#include "options.h"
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
    tracer->object(because("changes the nodes of the " + wrapper_called(name),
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
  const bool hidden = graph && graph->rules_.expired() && graph->created_at_ > rules->created_at_;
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

void WrapperRules::settle() const {
  const auto all = graphs();
  for (const auto& graph : all) graph->launcher_->hasten();
  for (const auto& graph : all) graph->launcher_->settle();
}

std::vector<std::string> WrapperRules::fusion_notes() const {
  constexpr size_t kMost = 4;
  std::vector<std::string> notes;
  for (const auto& graph : graphs()) {
    std::string note = graph->launcher_->counts().fusion_note;
    if (!note.empty() && notes.size() < kMost && std::ranges::count(notes, note) == 0) {
      notes.push_back(std::move(note));
    }
  }
  return notes;
}

void WrapperRules::require_match(std::span<const std::shared_ptr<Graph>> graphs,
                                 const Selector& selector) const {
  const auto known = history_.find(selector.key);
  if (graphs.empty() || falls_back_ || (known != history_.end() && known->second.matched)) return;
  throw GraphError(wrapper_called(name_) + ": cannot change an empty selection: " +
                   graphs[0]->editor_->catalog()->explain_empty(selector));
}

void WrapperRules::note_reach(Toggle& toggle, Editor& graph) {
  const auto catalog = graph.catalog();
  const Indices nodes = catalog->select(*toggle.selector);
  if (nodes->empty()) return;
  history_[toggle.selector->key].matched = true;
  toggle.in_backward |= catalog->graph().recording().backward;
  toggle.needs_graph |= !toggle.enabled && std::ranges::any_of(*nodes, [&](uint32_t node) {
    return catalog->graph().instruction_of(node).name.empty();
  });
}

void WrapperRules::publish(Toggles toggles) {
  // Everything is enabled until the first toggle that says otherwise.
  toggles.erase(toggles.begin(), std::ranges::find(toggles, false, &Toggle::enabled));
  *toggled_ = !toggles.empty();
  toggles_ = std::make_shared<const Toggles>(std::move(toggles));
}

size_t WrapperRules::set_enabled(std::shared_ptr<const Selector> selector, bool enabled, bool force,
                                 Editor* origin) {
  object_if_traced(name_);
  if (origin != nullptr) selector = origin->portable(std::move(selector));
  const DisposalPause pause;
  const std::lock_guard lock(mutex_);
  const auto graphs = captured_graphs();
  Toggle toggle{selector, enabled, force, !selects_operators(*selector)};
  size_t count = 0;
  for (const auto& graph : graphs) {
    Editor& editor = *graph->editor_;
    const size_t nodes = editor.check_toggle(*selector, enabled, force);
    count += origin == nullptr || origin == &editor ? nodes : 0;
    note_reach(toggle, editor);
  }
  if (count == 0 && origin == nullptr) require_match(graphs, *selector);
  for (const auto& graph : graphs) graph->editor_->apply_toggle(selector, enabled);

  Toggles toggles = *toggles_;
  const bool covers_all = selector->filter == NodeFilter();
  std::erase_if(toggles, [&](const Toggle& earlier) {
    return covers_all || earlier.selector->key == selector->key;
  });
  toggles.push_back(std::move(toggle));
  publish(std::move(toggles));
  return count;
}

size_t WrapperRules::set_attribute(AttributeRule rule, Editor* origin) {
  object_if_traced(name_);
  if (origin != nullptr) rule.selector = origin->portable(std::move(rule.selector));
  if (rule.value.attribute() == AttributeKind::PRIORITY && origin == nullptr) {
    check_priority(wrapper_called(name_) + ": a priority", rule.value.int_value(), std::nullopt);
  }
  const DisposalPause pause;
  const std::lock_guard lock(mutex_);
  const auto graphs = captured_graphs();
  std::vector<Editor*> matching;
  for (const auto& graph : graphs) {
    Editor& editor = *graph->editor_;
    if (!editor.catalog()->select(*rule.selector)->empty()) matching.push_back(&editor);
  }
  if (matching.empty() && origin == nullptr) require_match(graphs, *rule.selector);

  // Only the first may refuse it. The others' kernels may be of other shapes.
  Editor* first = origin != nullptr || matching.empty() ? origin : matching[0];
  size_t count = first != nullptr ? first->set_attribute(rule) : 0;
  rule.skip_unsupported = true;
  for (Editor* editor : matching) {
    const size_t more = editor == first ? 0 : editor->set_attribute(rule);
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

Registry::View WrapperRules::make_graph(std::string name,
                                        std::shared_ptr<const CapturedGraph> captured,
                                        LaunchPlan plan) {
  Registry::View view = Registry::add_view(std::move(name), captured->pool()->device());
  view.graph->rules_ = weak_from_this();
  view.launcher->owner = this;
  std::unique_lock lock(mutex_);
  std::vector<AttributeRule> attributes = attributes_;
  lock.unlock();
  view.graph->editor_->load_for_wrapper(std::move(captured), std::move(plan),
                                        std::move(attributes));
  return view;
}

void WrapperRules::attach(const std::shared_ptr<Graph>& graph) {
  const DisposalPause pause;
  const std::lock_guard lock(mutex_);
  Editor& editor = *graph->editor_;
  Toggles toggles = *toggles_;
  for (Toggle& toggle : toggles) {
    editor.check_toggle(*toggle.selector, toggle.enabled, /*force=*/true);
    editor.apply_toggle(toggle.selector, toggle.enabled);
    note_reach(toggle, editor);
  }
  if (std::ranges::none_of(toggles, &Toggle::forced)) editor.require_fed();
  publish(std::move(toggles));
  editor.catch_up(attributes_);
  if (graphs_.size() == graphs_.capacity()) {
    std::erase_if(graphs_, [](const auto& weak) { return weak.expired(); });
    graphs_.reserve(2 * graphs_.size());
  }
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
