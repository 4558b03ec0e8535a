#include "graph_state.h"

#include <c10/cuda/CUDAGuard.h>

#include "../capture/pool.h"
#include "../trace/tracer.h"
#include "options.h"
#include "spelling.h"
#include "wrapper_rules.h"

namespace cudagraph_ext::detail {
namespace {

double milliseconds(uint64_t nanoseconds) { return static_cast<double>(nanoseconds) / 1e6; }

}  // namespace

GraphOptions resolve(const GraphOptions& options) {
  GraphOptions resolved = options;
  if (options.device) {
    check_device("a graph's device", *options.device);
  } else {
    // Without a GPU, it is the capture that fails.
    resolved.device = c10::cuda::device_count() == 0 ? 0 : c10::cuda::current_device();
  }
  if (options.pool && (options.pool->first == 0) == (options.pool->second == 0)) {
    throw std::invalid_argument("a graph's pool must come from graph_pool_handle() or pool()");
  }
  return resolved;
}

void GraphState::rethrow(Errors errors) {
  if (errors == Errors::Counted) ++error_count_;
  const std::string prefix = "graph " + in_quotes(name_) + ": ";
  try {
    throw;
  } catch (const CaptureError& error) {
    throw CaptureError(prefix + error.what());
  } catch (const GraphError& error) {
    throw GraphError(prefix + error.what());
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(prefix + error.what());
  }
}

template <class Work>
auto GraphState::locked(Errors errors, Work work) {
  try {
    Retired retired;
    const std::lock_guard lock(mutex_);
    require_captured();
    const c10::cuda::CUDAGuard guard(device_);
    return work(retired);
  } catch (...) {
    rethrow(errors);
  }
}

void GraphState::object_if_traced() const {
  if (Tracer* tracer = Tracer::current()) {
    tracer->object(because("replays or changes the graph '" + name_ + "'",
                           "Do that outside the wrapped call."));
  }
}

void GraphState::require_captured() const {
  if (!current_) throw GraphError("it holds no capture. Capture it first, or again after a reset.");
}

void GraphState::require_node(uint32_t node) const {
  if (node >= catalog_->size()) {
    throw GraphError("node " + std::to_string(node) + " is gone: the latest capture has " +
                     std::to_string(catalog_->size()) + " nodes");
  }
}

std::shared_ptr<const Clock> GraphState::new_clock() {
  return clocks_.emplace_back(std::make_shared<const Clock>(device_));
}

Executable::Pointer GraphState::instantiate(std::shared_ptr<Wiring> wiring) {
  auto executable = Executable::make(std::move(wiring), catalog_->pool(), toggles_.enabled());
  ++statistics_.instantiation_count;
  return executable;
}

void GraphState::replace(std::shared_ptr<Wiring> wiring, Recipe recipe, Retired& retired) {
  retired.push_back(std::exchange(current_, instantiate(std::move(wiring))));
  recipe_ = std::move(recipe);
}

std::optional<StarvedReader> GraphState::require_allowed(std::span<const uint32_t> nodes,
                                                         bool enabled, bool force) {
  if (!enabled) require_switchable(*catalog_, nodes);
  const std::optional<StarvedReader> starved = toggles_.starved_by(nodes, enabled);
  if (starved && !force) refuse_toggle(*catalog_, *starved);
  return starved;
}

void GraphState::switch_nodes(const std::shared_ptr<const Selector>& selector,
                              std::span<const uint32_t> nodes, bool enabled, bool forced,
                              Retired& retired) {
  if (rival_ &&
      std::ranges::any_of(nodes, [&](auto n) { return toggles_.enabled()[n] != enabled; }))
    settle(retired);
  current_->set_enabled(nodes, enabled, toggles_.enabled());
  toggles_.set(selector, nodes, enabled, forced);
}

void GraphState::set_enabled(const std::shared_ptr<const Selector>& selector, bool enabled,
                             bool force) {
  if (const auto rules = rules_.lock()) {
    rules->set_enabled(selector, enabled, force, this);
    return;
  }
  object_if_traced();
  locked(Errors::Counted, [&](Retired& retired) {
    const Indices nodes = select_some(*catalog_, *selector);
    const bool forced = require_allowed(*nodes, enabled, force).has_value();
    switch_nodes(selector, *nodes, enabled, forced, retired);
  });
}

std::shared_ptr<const Selector> GraphState::portable(std::shared_ptr<const Selector> selector) {
  return locked(Errors::Counted, [&](Retired&) {
    select_some(*catalog_, *selector);
    return catalog_->portable(selector);
  });
}

size_t GraphState::check_toggle(const Selector& selector, bool enabled, bool force) {
  return locked(Errors::Counted, [&](Retired&) {
    const Indices nodes = catalog_->select(selector);
    require_allowed(*nodes, enabled, force);
    return nodes->size();
  });
}

void GraphState::apply_toggle(const std::shared_ptr<const Selector>& selector, bool enabled) {
  locked(Errors::Counted, [&](Retired& retired) {
    switch_nodes(selector, *catalog_->select(*selector), enabled, false, retired);
  });
}

void GraphState::require_fed() {
  locked(Errors::Counted, [&](Retired&) {
    if (const auto starved = toggles_.starved()) refuse_toggle(*catalog_, *starved);
  });
}

void GraphState::catch_up(const std::vector<AttributeRule>& attributes) {
  locked(Errors::Counted, [&](Retired& retired) {
    if (std::ranges::equal(recipe_.attributes, attributes, [](const auto& a, const auto& b) {
          return a.selector == b.selector && a.value == b.value;
        })) {
      return;
    }
    settle(retired);
    Recipe recipe = recipe_;
    recipe.attributes = attributes;
    auto wiring = std::make_shared<Wiring>(*catalog_, recipe, current_->wiring().clock());
    replace(std::move(wiring), std::move(recipe), retired);
  });
}

size_t GraphState::set_attribute(const AttributeRule& rule) {
  if (const auto rules = rules_.lock()) return rules->set_attribute(rule, this);
  object_if_traced();
  return apply_attribute(rule);
}

size_t GraphState::apply_attribute(const AttributeRule& rule) {
  return locked(Errors::Counted, [&](Retired& retired) {
    const AttributeKind kind = rule.value.attribute();
    if (kind == AttributeKind::PRIORITY) {
      check_priority("a priority", rule.value.int_value(), device_);
    }
    const Indices nodes = select_some(*catalog_, *rule.selector);
    settle(retired);

    // Built from scratch and instantiated now, so that a refusal at any step changes nothing.
    Recipe recipe = recipe_;
    recipe.attributes.push_back(rule);
    auto wiring = std::make_shared<Wiring>(*catalog_, recipe, current_->wiring().clock());
    const size_t count = wiring->last_rule_count();
    if (count == 0) return count;

    const bool covers_all = std::cmp_equal(
        count, std::ranges::count_if(*nodes, [&](auto node) { return catalog_->is_kernel(node); }));
    std::erase_if(recipe.attributes, [&](const AttributeRule& earlier) {
      return earlier.selector->key == rule.selector->key && earlier.value.attribute() == kind &&
             (covers_all || earlier.value == rule.value);
    });
    recipe.attributes.push_back(rule);
    replace(std::move(wiring), std::move(recipe), retired);
    return count;
  });
}

bool GraphState::optimize() {
  return locked(Errors::Counted, [&](Retired& retired) {
    settle(retired);
    const bool changes = !recipe_.overlapped && catalog_->overlap() != nullptr;
    if (changes) {
      Recipe recipe = recipe_;
      recipe.overlapped = true;
      auto wiring = std::make_shared<Wiring>(*catalog_, recipe, current_->wiring().clock());
      replace(std::move(wiring), std::move(recipe), retired);
      ++statistics_.optimization_count;
    }
    overlap_wanted_ = true;
    return changes;
  });
}

void GraphState::reset() {
  abandon_capture();
  std::shared_ptr<const Catalog> catalog;
  std::shared_ptr<StaticTensors> static_tensors;
  std::vector<std::shared_ptr<const Clock>> clocks;
  const Clock* last_clock = nullptr;
  {
    Retired retired;
    const std::lock_guard lock(mutex_);
    captured_ = false;
    retired.push_back(std::move(current_));
    retired.push_back(std::move(rival_));
    catalog = std::move(catalog_);
    static_tensors = std::move(static_tensors_);
    clocks = std::exchange(clocks_, {});
    last_clock = std::exchange(last_clock_, nullptr);
    recipe_ = {};
    overlap_wanted_ = false;
    toggles_ = {};
  }
  // Read only now, when disposal has waited for the launches in flight.
  const std::lock_guard lock(mutex_);
  for (const auto& clock : clocks) {
    statistics_.total_execution_time_ms += milliseconds(clock->read().total);
  }
  if (last_clock != nullptr) {
    statistics_.last_execution_time_ms = milliseconds(last_clock->read().last);
  }
}

std::shared_ptr<const Catalog> GraphState::catalog() {
  return locked(Errors::Uncounted, [&](Retired&) { return catalog_; });
}

std::shared_ptr<const Catalog> GraphState::catalog_with(uint32_t node) {
  return locked(Errors::Uncounted, [&](Retired&) {
    require_node(node);
    return catalog_;
  });
}

std::shared_ptr<StaticTensors> GraphState::static_tensors() {
  return locked(Errors::Uncounted, [&](Retired&) { return static_tensors_; });
}

std::vector<uint32_t> GraphState::dependencies(uint32_t node) {
  return locked(Errors::Uncounted, [&](Retired&) {
    require_node(node);
    return current_->wiring().dependencies(node);
  });
}

bool GraphState::enabled(uint32_t node) {
  return locked(Errors::Uncounted, [&](Retired&) {
    require_node(node);
    return current_->enabled(node);
  });
}

uint64_t GraphState::flags() {
  return locked(Errors::Uncounted, [&](Retired&) { return current_->flags(); });
}

KernelNodeAttribute GraphState::attribute(uint32_t node, AttributeKind kind) {
  return locked(Errors::Uncounted, [&](Retired&) {
    require_node(node);
    if (!catalog_->is_kernel(node)) {
      throw GraphError(catalog_->describe(node) + " is a " + kind_name(catalog_->type(node)) +
                       " node, and only kernel nodes have attributes");
    }
    return AttributeCodec::decode(
        static_cast<int64_t>(kind),
        get_attribute(current_->wiring().node(node), launch_attribute(kind)));
  });
}

std::pair<cudaGraph_t, cudaGraphExec_t> GraphState::raw() {
  return locked(Errors::Uncounted, [&](Retired& retired) {
    settle(retired);
    return std::pair(current_->wiring().graph(), current_->raw());
  });
}

c10::MempoolId_t GraphState::pool_id() {
  return given_pool_ && !captured() ? *given_pool_ : catalog()->pool()->id();
}

void GraphState::print_dot(const std::string& path, unsigned flags) {
  locked(Errors::Uncounted,
         [&](Retired&) { detail::print_dot(current_->wiring().graph(), path, flags); });
}

GraphStatistics GraphState::statistics() {
  const std::lock_guard lock(mutex_);
  GraphStatistics statistics = statistics_;
  statistics.error_count = error_count_;
  if (current_) {
    statistics.node_count = catalog_->size();
    statistics.edge_count = static_cast<int64_t>(current_->wiring().edge_count());
    statistics.memory_bytes = static_cast<int64_t>(catalog_->pool()->bytes());
  }
  uint64_t last = 0;
  for (const auto& clock : clocks_) {
    const ClockReading reading = clock->read();
    statistics.total_execution_time_ms += milliseconds(reading.total);
    if (reading.count > 0 && (last == 0 || clock.get() == last_clock_)) last = reading.last;
  }
  if (last != 0) statistics.last_execution_time_ms = milliseconds(last);
  return statistics;
}

}  // namespace cudagraph_ext::detail
