#include "editor.h"

#include <algorithm>
#include <utility>

#include "options.h"

namespace cudagraph_ext::detail {
namespace {

constexpr auto kCounted = Launcher::Errors::Counted;

void check_if_priority(const AttributeRule& rule, int device) {
  if (rule.value.attribute() != AttributeKind::PRIORITY) return;
  check_priority("a priority", rule.value.int_value(), device);
}

}  // namespace

void Editor::load(std::shared_ptr<const Catalog> catalog) {
  const DisposalPause pause;
  const std::lock_guard lock(mutex_);
  const c10::cuda::CUDAGuard guard(launcher_->device());
  ToggleMask toggles = carry_over(toggles_, attributes_, *catalog);
  launcher_->load(catalog->shared_graph(), resolve_attributes(attributes_, *catalog).attributes,
                  overlap_wanted_ ? plan_overlap(catalog->graph()) : nullptr, toggles.enabled());
  catalog_.swap(catalog);
  toggles_ = std::move(toggles);
  if (fusion_wanted_) launcher_->fuse();
}

void Editor::load_for_wrapper(std::shared_ptr<const CapturedGraph> captured, LaunchPlan plan,
                              std::vector<AttributeRule> attributes) {
  try {
    const DisposalPause pause;
    const std::lock_guard lock(mutex_);
    const c10::cuda::CUDAGuard guard(launcher_->device());
    catalog_ = std::make_shared<const Catalog>(captured);
    toggles_ = ToggleMask(captured->size(), captured->program());
    attributes_ = std::move(attributes);
    for (const AttributeRule& rule : attributes_) check_if_priority(rule, launcher_->device());
    plan.attributes = resolve_attributes(attributes_, *catalog_).attributes;
    launcher_->load_for_contest(std::move(captured), std::move(plan));
  } catch (...) {
    launcher_->rethrow(kCounted);
  }
}

// Nobody who holds a new graph's lock waits for another's.
void Editor::copy_from(Editor& original) {
  original.locked(kCounted, [&] {
    const std::lock_guard lock(mutex_);
    launcher_->copy_from(*original.launcher_);
    catalog_ = original.catalog_;
    toggles_ = original.toggles_;
    attributes_ = original.attributes_;
    overlap_wanted_ = original.overlap_wanted_;
    fusion_wanted_ = original.fusion_wanted_;
    if (fusion_wanted_) launcher_->fuse();
  });
}

void Editor::reset() {
  std::shared_ptr<const Catalog> catalog;
  const DisposalPause pause;
  const std::lock_guard lock(mutex_);
  launcher_->unload();
  catalog = std::move(catalog_);
  toggles_ = {};
  attributes_.clear();
  overlap_wanted_ = fusion_wanted_ = false;
}

std::shared_ptr<const Catalog> Editor::catalog() {
  return read([&](const Catalog&) { return catalog_; });
}

std::shared_ptr<Pool> Editor::unshared_pool() {
  const std::lock_guard lock(mutex_);
  return catalog_.use_count() == 1 ? catalog_->graph().pool() : nullptr;
}

std::optional<StarvedReader> Editor::require_allowed(std::span<const uint32_t> nodes, bool enabled,
                                                     bool force) {
  if (!enabled) require_switchable(*catalog_, nodes);
  const std::optional<StarvedReader> starved = toggles_.starved_by(nodes, enabled);
  if (starved && !force) refuse_toggle(*catalog_, *starved);
  return starved;
}

void Editor::set_enabled(const std::shared_ptr<const Selector>& selector, bool enabled,
                         bool force) {
  locked(kCounted, [&] {
    const Indices nodes = select_some(*catalog_, *selector);
    const bool forced = require_allowed(*nodes, enabled, force).has_value();
    launcher_->set_enabled(*nodes, enabled);
    toggles_.set(selector, *nodes, enabled, forced);
  });
}

size_t Editor::set_attribute(const AttributeRule& rule) {
  return locked(kCounted, [&] {
    check_if_priority(rule, launcher_->device());
    const Indices nodes = select_some(*catalog_, *rule.selector);
    std::vector<AttributeRule> rules = attributes_;
    rules.push_back(rule);
    auto [attributes, count] = resolve_attributes(rules, *catalog_);
    if (count == 0) return count;
    launcher_->set_attributes(std::move(attributes));

    const auto is_kernel = [&](uint32_t node) { return catalog_->graph().is_kernel(node); };
    const bool covers_all = std::cmp_equal(count, std::ranges::count_if(*nodes, is_kernel));
    std::erase_if(attributes_, [&](const AttributeRule& earlier) {
      return earlier.selector->key == rule.selector->key &&
             earlier.value.attribute() == rule.value.attribute() &&
             (covers_all || earlier.value == rule.value);
    });
    attributes_.push_back(rule);
    return count;
  });
}

bool Editor::optimize(bool fuse) {
  return locked(kCounted, [&] {
    const bool changed = launcher_->optimize();
    overlap_wanted_ = true;
    fusion_wanted_ |= fuse;
    return (fuse && launcher_->fuse()) || changed;
  });
}

std::shared_ptr<const Selector> Editor::portable(std::shared_ptr<const Selector> selector) {
  return locked(kCounted, [&] {
    select_some(*catalog_, *selector);
    return catalog_->portable(selector);
  });
}

size_t Editor::check_toggle(const Selector& selector, bool enabled, bool force) {
  return locked(kCounted, [&] {
    const Indices nodes = catalog_->select(selector);
    require_allowed(*nodes, enabled, force);
    return nodes->size();
  });
}

void Editor::apply_toggle(const std::shared_ptr<const Selector>& selector, bool enabled) {
  locked(kCounted, [&] {
    const Indices nodes = catalog_->select(*selector);
    launcher_->set_enabled(*nodes, enabled);
    toggles_.set(selector, *nodes, enabled, false);
  });
}

void Editor::require_fed() {
  locked(kCounted, [&] {
    if (const auto starved = toggles_.starved()) refuse_toggle(*catalog_, *starved);
  });
}

void Editor::catch_up(const std::vector<AttributeRule>& attributes) {
  locked(kCounted, [&] {
    const auto same = [](const AttributeRule& a, const AttributeRule& b) {
      return a.selector == b.selector && a.value == b.value;
    };
    if (std::ranges::equal(attributes_, attributes, same)) return;
    launcher_->set_attributes(resolve_attributes(attributes, *catalog_).attributes);
    attributes_ = attributes;
  });
}

}  // namespace cudagraph_ext::detail
