// What a Python call changes in its arguments, and in the state that counts among them.

#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <chrono>

#include "python_call.h"

namespace cudagraph_ext::detail {

// The stand-ins of a capture are in the places for as long as it runs.
void LiveCall::take_stores() {
  const Callee::Fields& fields = *callee_.fields;
  while (fields.claimed_by.value_or(std::this_thread::get_id()) != std::this_thread::get_id()) {
    const py::gil_scoped_release released;
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  has_stores = true;
  stores_ = fields.stores;
  places_ = Places(stores(kPlaces));
  places_.read(state_ = py::dict());
}

bool LiveCall::claim_state() {
  if (places_.empty() || has_claimed_) return true;
  has_claimed_ = callee_.fields->calls_in_progress == 1;
  if (has_claimed_) callee_.fields->claimed_by = std::this_thread::get_id();
  return has_claimed_;
}

bool LiveCall::learn_stores(Watch& before) {
  Snapshot& snapshot = static_cast<PythonWatch&>(before).snapshot();
  py::list rebound = snapshot.rebound();
  const py::list dicts = rebound.empty() ? py::list() : snapshot.dicts();
  if (!rebound.empty() && before.check(*this) == Match::Holds) rebound = py::list();
  if (rebound.empty() && (stores_ || !changed_arguments())) return false;
  const py::object learned = owned_name("_guards.stores", "learn")(
      stores_ ? stores_ : py::none(), callee().info.attr("knowledge"), rebound, dicts,
      std::vector<py::object>(objects.begin(), objects.end()));
  if (!learned.is_none()) callee_.fields->stores = learned;
  return !learned.is_none();
}

bool LiveCall::can_store(Watch& watch) {
  const Snapshot& snapshot = static_cast<PythonWatch&>(watch).snapshot();
  return stores_ && storable_ && !has_twins_ && std::ranges::none_of(containers_, [&](auto& it) {
           PyObject* const* attributes = _PyObject_GetDictPtr(it.second.ptr());
           return snapshot.has_container(it.second.ptr()) ||
                  (attributes != nullptr && snapshot.has_container(*attributes));
         });
}

/// As (place, copy, original), for containers and then for tensors.
py::list LiveCall::copies_with_originals() {
  if (!stores_) {
    Tensors tensors;
    Signature unused;
    Objects others;
    Flattener flattener(tensors, unused, others);
    flattener.containers = &containers_;
    flatten_arguments(flattener, values_, {});
  }
  py::list found;
  for (const auto& [place, copy] : copies_) {
    if (containers_.contains(place)) found.append(py::make_tuple(place, copy, containers_[place]));
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    found.append(py::make_tuple(py::none(), owned(THPVariable_Wrap(given_tensors_[i])),
                                owned(THPVariable_Wrap(inputs[i]))));
  }
  return found;
}

py::object LiveCall::stored() { return owned_name("_copies", "changes")(copies_with_originals()); }

void LiveCall::store(py::handle changes) {
  static const py::handle apply = package_name("_copies", "apply");
  for (const py::handle change : changes) {
    const auto fields = py::reinterpret_borrow<py::tuple>(change);
    apply(containers_.at(fields[0].cast<size_t>()), fields[1], fields[2], fields[3]);
  }
  places_.write(state_);
}

void LiveCall::put_back_arguments() {
  if (count_references() == references_ && !changed_arguments()) return;
  const py::object kept =
      owned_name("_copies", "put_back")(copies_with_originals(), result ? result : py::none());
  if (result) result = kept;
  if (stores_) places_.write(state_);
  changed_ = false;
}

}  // namespace cudagraph_ext::detail
