// What a Python call changes in its arguments, and in the state that counts among them.

#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <thread>

#include "python_call.h"

namespace cudagraph_ext::detail {

namespace {

// The stand-ins of a capture are in its places for as long as it runs, and any target may have the
// same places. The GIL protects these.
std::optional<std::thread::id> claimed_by;
int calls_with_places = 0;
thread_local int own_calls_with_places = 0;

}  // namespace

void LiveCall::take_stores() {
  while (claimed_by.value_or(std::this_thread::get_id()) != std::this_thread::get_id()) {
    const py::gil_scoped_release released;
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  stores_ = callee_.fields->stores;
  if (stores_ && Places::has_orphan(stores(kPlaces)))
    callee_.fields->stores = stores_ = py::object();
  if (!stores_) return;
  has_stores = true;
  places_ = Places(stores(kPlaces));
  shares_state = !places_.empty();
  places_.read(state_ = py::dict());
}

void LiveCall::begin_sharing() {
  ++calls_with_places;
  ++own_calls_with_places;
}

LiveCall::~LiveCall() {
  if (!shares_state) return;
  --calls_with_places;
  --own_calls_with_places;
  if (has_claimed_) claimed_by.reset();
}

bool LiveCall::claim_state() {
  if (!shares_state || claimed_by == std::this_thread::get_id()) return true;
  has_claimed_ = calls_with_places == own_calls_with_places;
  if (has_claimed_) claimed_by = std::this_thread::get_id();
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

const Containers& PythonCall::argument_containers() {
  if (stores_ || !containers_.empty()) return containers_;
  Tensors tensors;
  Signature unused;
  Objects others;
  Flattener flattener(tensors, unused, others);
  flattener.containers = &containers_;
  flatten_arguments(flattener, values_, {});
  return containers_;
}

/// As (place, copy, original), for containers and then for tensors.
py::list LiveCall::copies_with_originals() {
  argument_containers();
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
