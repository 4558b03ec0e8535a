#include "gradients.h"

#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <unordered_set>

#include "../call.h"

namespace cudagraph_ext::detail {
namespace {

using torch::autograd::AutogradMeta;

AutogradMeta& meta_of(const WeakTensor& leaf) {
  return *static_cast<AutogradMeta*>(leaf._unsafe_get_target()->autograd_meta());
}

size_t hook_count(const AutogradMeta& meta) {
  return meta.hooks_.size() + (meta.post_acc_grad_hooks_ ? 1 : 0);
}

bool is_usable(const at::Tensor& gradient) {
  return gradient.defined() && is_plain(*gradient.unsafeGetTensorImpl());
}

bool has_changed(bool at_a_call_step, const at::Tensor& now, const at::Tensor& original) {
  if (at_a_call_step && now.defined() && now.is_same(original)) {
    throw Refusal{because("puts a .grad back after a call step", "Do that outside the call.")};
  }
  return at_a_call_step || !now.is_same(original);
}

}  // namespace

Gradients::Gradients(const std::vector<WeakTensor>& leaves, Footprint& footprint, bool asked)
    : asked_(asked) {
  for (const WeakTensor& leaf : leaves) {
    if (leaf.expired()) continue;
    const AutogradMeta& meta =
        *torch::autograd::impl::materialize_autograd_meta(at::Tensor(leaf.lock()));
    Slot& slot = slots_.emplace_back(Slot{leaf, meta.grad_, meta.grad_.defined(), std::nullopt, 0,
                                          hook_count(meta), false, std::nullopt});
    if (!is_usable(slot.original)) continue;
    footprint.declare(extent_of(*slot.original.unsafeGetTensorImpl()));
    slot.version_bumps = version_of(*slot.original.unsafeGetTensorImpl());
  }
}

Tensors Gradients::present() const {
  Tensors found;
  for (const Slot& slot : slots_) {
    found.push_back(slot.leaf.expired() ? at::Tensor() : meta_of(slot.leaf).grad_);
  }
  return found;
}

void Gradients::note_changes() {
  const Tensors before = std::exchange(at_last_step_, present());
  if (!std::ranges::equal(before, at_last_step_, &at::Tensor::is_same)) {
    steps_before_change_ = at_call_steps_.size();
  }
}

void Gradients::note_call_step(Tensors& given) {
  note_changes();
  auto& changes = at_call_steps_.emplace_back();
  for (Slot& slot : slots_) {
    if (slot.leaf.expired()) continue;
    const at::Tensor& now = meta_of(slot.leaf).grad_;
    slot.changed = has_changed(slot.changed, now, slot.original);
    if (!slot.changed) continue;
    changes.emplace_back(slot.leaf, now.defined() ? std::optional(given.size()) : std::nullopt);
    if (now.defined()) given.push_back(now);
  }
}

void Gradients::move_call_steps(size_t first_output) {
  for (auto& changes : at_call_steps_) {
    for (auto& [_, output] : changes) {
      if (output) *output += first_output;
    }
  }
}

void Gradients::before_call_step(size_t step, at::TensorList outputs) const {
  for (const auto& [leaf, output] : at_call_steps_[step]) {
    if (!leaf.expired()) meta_of(leaf).grad_ = output ? outputs[*output] : at::Tensor();
  }
}

void Gradients::settle(const Footprint& footprint, bool always, Tensors& outputs,
                       at::TensorList given) {
  if (!at_call_steps_.empty()) note_changes();
  at_last_step_.clear();
  std::unordered_set<const c10::StorageImpl*> shown;
  for (const at::TensorList tensors : {at::TensorList(outputs), given}) {
    for (const at::Tensor& it : tensors) {
      if (is_usable(it)) shown.insert(it.storage().unsafeGetStorageImpl());
    }
  }
  std::erase_if(slots_, [](const Slot& slot) { return slot.leaf.expired(); });
  for (Slot& slot : slots_) {
    if (is_usable(slot.original)) {
      const c10::TensorImpl& original = *slot.original.unsafeGetTensorImpl();
      const Touched touched = footprint.touched(extent_of(original));
      if (touched.read || touched.written ||
          shown.contains(original.unsafe_storage().unsafeGetStorageImpl()))
        slot.used = Placement::of(original);
      slot.version_bumps = version_of(original) - slot.version_bumps;
    }
    const at::Tensor& now = meta_of(slot.leaf).grad_;
    slot.changed = has_changed(slot.changed, now, slot.original);
    if (slot.changed && now.defined()) {
      slot.output = outputs.size();
      outputs.push_back(now);
    }
    always |= slot.changed || slot.used;
  }
  if (!always) slots_.clear();
}

void Gradients::rewind() {
  at_last_step_.clear();
  for (Slot& slot : slots_) {
    if (!slot.leaf.expired()) meta_of(slot.leaf).grad_ = std::move(slot.original);
  }
}

bool Gradients::hold() const {
  return std::ranges::all_of(slots_, [&](const Slot& slot) {
    if (slot.leaf.expired()) return false;
    const AutogradMeta& meta = meta_of(slot.leaf);
    // A call that drops a gradient unread does the same if there is none.
    const bool dropped = !asked_ && slot.defined && slot.changed && !slot.used;
    return (dropped || meta.grad_.defined() == slot.defined) && hook_count(meta) == slot.hooks &&
           (!slot.used || slot.used->matches(*meta.grad_.unsafeGetTensorImpl()));
  });
}

Tensors Gradients::drop(const Outputs& outputs) const {
  Tensors waiting;
  waiting.reserve(slots_.size());
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (i + kPrefetchDistance < slots_.size()) {
      prefetch(meta_of(slots_[i + kPrefetchDistance].leaf).grad_.unsafeGetTensorImpl(), 64);
    }
    const Slot& slot = slots_[i];
    at::Tensor& held = meta_of(slot.leaf).grad_;
    if (!slot.changed || slot.used || !held.defined()) continue;
    if (asked_ && !slot.output) continue;  // `undo_drop` would have none to put back.
    at::Tensor gradient = std::exchange(held, {});
    if (slot.output && gradient.use_count() == 1 && outputs.excuse(*slot.output, gradient)) {
      waiting.push_back(std::move(gradient));
    }
  }
  return waiting;
}

// The call will drop them unread, but a graph that is captured from it should find that it does.
void Gradients::undo_drop(const Outputs& outputs) const {
  for (const Slot& slot : slots_) {
    if (slot.defined && slot.output && !slot.used) {
      meta_of(slot.leaf).grad_ = outputs.lent(*slot.output);
    }
  }
}

void Gradients::after_launch(at::TensorList outputs) const {
  for (const Slot& slot : slots_) {
    at::Tensor& gradient = meta_of(slot.leaf).grad_;
    if (slot.used && slot.version_bumps > 0) {
      const c10::TensorImpl& impl = *gradient.unsafeGetTensorImpl();
      set_version(impl, version_of(impl) + 1);
    }
    if (slot.changed) gradient = slot.output ? outputs[*slot.output] : at::Tensor();
  }
}

}  // namespace cudagraph_ext::detail
