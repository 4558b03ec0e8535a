#include "snapshot.h"

#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <bit>
#include <string_view>

#include "../../../compat/extent.h"
#include "../../../trace/outside.h"

namespace cudagraph_ext::detail {
namespace {

bool is_immutable(PyObject* value) {
  static const py::handle types = package_name("_guards.containers", "COMPARED_TYPES");
  return PySet_Contains(types.ptr(), reinterpret_cast<PyObject*>(Py_TYPE(value))) == 1;
}

std::string bytes_of(PyObject* object) {
  const py::object bytes = py::reinterpret_steal<py::object>(PyBytes_FromObject(object));
  if (!bytes) throw py::error_already_set();
  return bytes.cast<std::string>();
}

/// Where a function keeps what one of its descriptors gives, or null.
const void* function_field(PyObject* object, PyObject* descriptor) {
  if (!PyFunction_Check(object)) return nullptr;
  const auto* function = reinterpret_cast<PyFunctionObject*>(object);
  const std::string_view name = PyUnicode_AsUTF8(PyDescr_NAME(descriptor));
  if (name == "__code__") return &function->func_code;
  if (name == "__defaults__") return &function->func_defaults;
  return name == "__kwdefaults__" ? &function->func_kwdefaults : nullptr;
}

bool is_enum(PyObject* value) {
  static const py::handle enumeration = package_name("_guards.containers", "Enum");
  return PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(enumeration.ptr())) != 0;
}

/// Whether it counts by its identity alone, and is not there for good as a class or a module is.
bool is_instance(PyObject* value) {
  PyTypeObject* type = Py_TYPE(value);
  return PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) &&
         !PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE) && PyType_SUPPORTS_WEAKREFS(type) &&
         !PyType_Check(value) && !PyModule_Check(value) && !PyDict_Check(value) &&
         !PyList_Check(value) && !PyAnySet_Check(value) && !PyTuple_Check(value) &&
         !PyFloat_Check(value) && !THPVariable_Check(value) && !is_enum(value);
}

}  // namespace

Snapshot::Value Snapshot::hold_strongly(PyObject* object) {
  if (!THPVariable_Check(object)) return {object, borrowed(object), std::nullopt};
  return {nullptr, {}, WeakTensor(THPVariable_Unpack(object).getIntrusivePtr())};
}

Snapshot::Value Snapshot::hold(PyObject* object) const {
  if (!is_instance(object)) return hold_strongly(object);
  return {object, owned(PyWeakref_NewRef(object, on_death_.ptr())), std::nullopt};
}

void Snapshot::on_death(py::handle reference) {
  PyObject* dead = nullptr;
  for (const Guard& guard : guards_) {
    if (guard.holder.reference.is(reference)) dead = guard.holder.address;
    for (const Value& value : guard.values) {
      if (value.reference.is(reference)) dead = value.address;
    }
  }
  for (uint32_t index = 0; index < guards_.size() && !gone_; ++index) {
    const std::vector<Value>& values = guards_[index].values;
    const auto value = std::ranges::find(values, dead, &Value::address);
    if (value == values.end()) continue;
    const bool keyed = guards_[index].kind == Kind::Dict && (value - values.begin()) % 2 == 1;
    differing_ = index;
    if (keyed && value[-1].address != nullptr && PyUnicode_Check(value[-1].address)) {
      differing_key_ = value[-1].reference;
    }
    break;
  }
  gone_ = true;
  if (!checking_) let_go();
}

Snapshot::Snapshot(const py::list& guards)
    : on_death_(py::cpp_function([this](py::handle reference) { on_death(reference); })) {
  guards_.reserve(guards.size());
  std::vector<py::object> values;
  for (const py::handle entry : guards) {
    const auto fields = entry.cast<py::tuple>();
    const auto index = static_cast<uint32_t>(guards_.size());
    const auto kind = fields[0].cast<Kind>();
    if (!is_in_snapshot(kind)) break;
    PyObject* object = fields[1].ptr();
    const bool of_instance = kind == Kind::Object || kind == Kind::Slot || kind == Kind::Attributes;
    Value holder = of_instance && is_instance(object) ? hold(object) : Value{object, fields[1], {}};
    Guard& guard = guards_.emplace_back(
        Guard{kind, std::move(holder), fields[2], fields[3].cast<bool>(), {}, {}, 0});
    values.clear();
    read_guarded(kind, object, guard.detail.ptr(), values);
    for (const py::object& value : values) guard.values.push_back(hold(value.ptr()));
    if (guard.kind == Kind::Buffer) guard.bytes = bytes_of(object);
    if (guard.kind == Kind::Dict || guard.kind == Kind::Sequence)
      containers_.emplace(object, index);
    if (guard.kind == Kind::Dict) {
      guard.slot = dicts_.add(object, guard.detail.ptr(), index);
    } else if (guard.kind == Kind::Cache) {
      guard.slot = dicts_.add(guard.detail.ptr(), Py_None, index);
    } else if (const auto words = words_of(index); !words.empty()) {
      guard.slot = words_.size();
      words_.insert(words_.end(), words.begin(), words.end());
    } else {
      polled_.push_back(index);
    }
  }
}

/// None if the guard must be polled. Call it only while the guard is as it was.
c10::SmallVector<Snapshot::Word, 2> Snapshot::words_of(uint32_t index) const {
  const Guard& guard = guards_[index];
  PyObject* object = guard.holder.address;
  if (guard.kind == Kind::Sequence && guard.values.empty() && PyAnySet_Check(object)) {
    return {{&reinterpret_cast<PySetObject*>(object)->used, nullptr, index}};
  }
  c10::SmallVector<Word, 2> words;
  for (const Value& value : guard.values) {
    const void* at = nullptr;
    if (guard.kind == Kind::Cell) at = &reinterpret_cast<PyCellObject*>(object)->ob_ref;
    if (guard.kind == Kind::Slot) at = function_field(object, guard.detail.ptr());
    if (guard.kind == Kind::Object) {
      at = words.empty() ? static_cast<void*>(&object->ob_type) : _PyObject_GetDictPtr(object);
    }
    // An address says which object it is only while that is held, and a tensor is not.
    if (at == nullptr || value.tensor) return {};
    words.push_back({at, word_at(address(at)) == 0 ? nullptr : value.address, index});
  }
  return words;
}

void Snapshot::renew_words(uint32_t index) {
  std::ranges::copy(words_of(index), words_.data() + guards_[index].slot);
}

Match Snapshot::check() {
  if (gone_) return Match::Gone;
  // Reading a guard may start the collector.
  checking_ = true;
  const auto checked = c10::make_scope_exit([&] { checking_ = false; });
  Match match = Match::Holds;
  const std::vector<size_t>& suspects = dicts_.suspects();
  while (match == Match::Holds && !suspects.empty()) {
    const size_t slot = suspects.back();
    match = compare(dicts_.id(slot), guards_[dicts_.id(slot)].holder.address);
    if (match == Match::Holds) dicts_.settle(slot);
  }
  for (auto at = polled_.begin(); match == Match::Holds && at != polled_.end(); ++at) {
    match = compare(*at, guards_[*at].holder.address);
  }
  if (match == Match::Holds) match = check_words();
  // Half a replacement would leave some guards watched in the old container and some in the new.
  gone_ |= match == Match::Gone || (match != Match::Holds && !replaced_.empty());
  const Match verdict = gone_ ? Match::Gone : match;
  if (!replaced_.empty()) std::exchange(replaced_, {}).clear();
  if (gone_) let_go();
  return verdict;
}

Match Snapshot::check_words() {
  constexpr size_t kAhead = 2 * kPrefetchDistance;
  for (size_t i = 0; i < words_.size() && !gone_; ++i) {
    if (i + kAhead < words_.size()) prefetch(words_[i + kAhead].at, 1);
    const Word& word = words_[i];
    if (word_at(address(word.at)) == address(word.value)) continue;
    const Match match = compare(word.guard, guards_[word.guard].holder.address);
    if (match != Match::Holds) return match;
    renew_words(word.guard);
  }
  return Match::Holds;
}

/// New entries are no concern of a call that found all of its own there.
Match Snapshot::compare_cache(Guard& guard) {
  std::vector<py::object> now;
  read_guarded(guard.kind, guard.holder.address, guard.detail.ptr(), now);
  std::unordered_map<PyObject*, PyObject*> results;
  for (size_t i = 0; i < now.size(); i += 2) results.emplace(now[i].ptr(), now[i + 1].ptr());
  for (size_t i = 0; i < guard.values.size(); i += 2) {
    const auto result = results.find(guard.values[i].address);
    if (result == results.end() || compare(guard.values[i + 1], result->second) != Match::Holds) {
      return Match::Gone;
    }
  }
  new_cache_entries_ |= now.size() > guard.values.size();
  return Match::Holds;
}

Match Snapshot::compare(uint32_t index, PyObject* object) {
  if (gone_) return Match::Gone;
  Guard& guard = guards_[index];
  const auto differs = [&](Match match, py::object key) {
    differing_ = index;
    std::swap(differing_key_, key);
    return match;
  };
  if (guard.kind == Kind::Cache) {
    return compare_cache(guard) == Match::Holds ? Match::Holds : differs(Match::Gone, py::none());
  }
  if (guard.kind == Kind::Buffer) {
    return bytes_of(object) == guard.bytes ? Match::Holds : differs(Match::Differs, py::none());
  }
  std::vector<py::object> read_values;
  std::span<PyObject* const> now;
  if (PyList_Check(object) && guard.kind == Kind::Sequence) {
    now = {PySequence_Fast_ITEMS(object), static_cast<size_t>(PyList_GET_SIZE(object))};
  } else {
    read_guarded(guard.kind, object, guard.detail.ptr(), read_values);
    static_assert(sizeof(py::object) == sizeof(PyObject*));
    now = {reinterpret_cast<PyObject* const*>(read_values.data()), read_values.size()};
  }
  const bool keyed = guard.kind == Kind::Dict || guard.kind == Kind::Attributes;
  for (size_t i = 0; i < std::max(now.size(), guard.values.size()); ++i) {
    const bool both = i < now.size() && i < guard.values.size();
    const Match match = both ? compare(guard.values[i], now[i]) : Match::Differs;
    if (match == Match::Holds) continue;
    if (!keyed) return differs(match, py::none());
    // With a key added or removed, the longer side names it.
    const size_t at = i - i % 2;
    const bool added = now.size() >= guard.values.size();
    py::object key = added ? borrowed(now[at]) : guard.values[at].reference;
    return differs(i == at ? Match::Differs : match,
                   key && PyUnicode_Check(key.ptr()) ? key : py::none());
  }
  return Match::Holds;
}

Match Snapshot::compare(Value& old, PyObject* now) {
  if (old.tensor) {
    if (old.tensor->expired()) return Match::Gone;
    return old.is(now) ? Match::Holds : Match::Differs;
  }
  PyObject* was = old.address;
  if (was == now) return Match::Holds;
  if (old.is_weak()) return Match::Gone;
  const bool immutable = is_immutable(was);
  // A choice among named things may come back, and holding the old one costs nothing.
  if (PyFunction_Check(was) || PyCFunction_Check(was) || PyType_Check(was) || is_enum(was)) {
    return Match::Differs;
  }
  if (Py_TYPE(was) != Py_TYPE(now)) return immutable ? Match::Differs : Match::Gone;
  Match match = Match::Gone;
  if (PyFloat_Check(was)) {
    const auto bits = [](PyObject* it) { return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(it)); };
    return bits(was) == bits(now) ? Match::Holds : Match::Differs;
  }
  if (immutable)
    return PyObject_RichCompareBool(was, now, Py_EQ) == 1 ? Match::Holds : Match::Differs;
  if (PyMethod_Check(was)) {
    const bool same = PyMethod_GET_FUNCTION(was) == PyMethod_GET_FUNCTION(now) &&
                      PyMethod_GET_SELF(was) == PyMethod_GET_SELF(now);
    return same ? Match::Holds : Match::Gone;
  }
  if (PyTuple_Check(was)) {
    match = PyTuple_GET_SIZE(was) == PyTuple_GET_SIZE(now) ? Match::Holds : Match::Differs;
    for (Py_ssize_t i = 0; match == Match::Holds && i < PyTuple_GET_SIZE(was); ++i) {
      Value item = hold_strongly(PyTuple_GET_ITEM(was, i));
      match = compare(item, PyTuple_GET_ITEM(now, i));
    }
  } else {
    match = rebind(was, now);
  }
  if (match == Match::Holds) replaced_.push_back(std::exchange(old, hold_strongly(now)).reference);
  return match;
}

/// A container that is replaced by an equal one is no change, but the new one must be watched.
Match Snapshot::rebind(PyObject* old, PyObject* now) {
  static const py::handle types = package_name("_guards.containers", "REPLACEABLE_TYPES");
  const auto found = containers_.find(old);
  if (found == containers_.end() || guards_[found->second].shared || containers_.contains(now) ||
      PySet_Contains(types.ptr(), reinterpret_cast<PyObject*>(Py_TYPE(old))) != 1 ||
      !guards_[found->second].detail.is_none()) {
    return Match::Gone;
  }
  const uint32_t index = found->second;
  if (const Match match = compare(index, now); match != Match::Holds) return match;
  Guard& guard = guards_[index];
  containers_.erase(old);
  containers_.emplace(now, index);
  if (guard.kind == Kind::Dict) dicts_.replace(guard.slot, now);
  replaced_.push_back(std::exchange(guard.holder, hold_strongly(now)).reference);
  if (guard.kind == Kind::Sequence) renew_words(index);
  return Match::Holds;
}

void Snapshot::let_go() {
  gone_ = true;
  dicts_.clear();
  containers_.clear();
  std::exchange(guards_, {}).clear();
}

bool Snapshot::covers(PyObject* object) const {
  return std::ranges::any_of(guards_, [&](const Guard& guard) {
    return guard.holder.address == object ||
           std::ranges::find(guard.values, object, &Value::address) != guard.values.end();
  });
}

py::list Snapshot::rebound() {
  py::list found;
  if (gone_) return found;
  std::vector<uint32_t> suspects = polled_;
  for (const size_t slot : dicts_.suspects()) suspects.push_back(dicts_.id(slot));
  for (const uint32_t index : suspects) {
    const Guard& guard = guards_[index];
    if (guard.kind != Kind::Dict && guard.kind != Kind::Sequence) continue;
    std::vector<py::object> now;
    read_guarded(guard.kind, guard.holder.address, guard.detail.ptr(), now);
    if (std::ranges::equal(guard.values, now, &Value::is, {}, [](auto& it) { return it.ptr(); })) {
      continue;
    }
    py::list before;
    for (const Value& value : guard.values) {
      const size_t at = before.size();
      before.append(at < now.size() && value.is(now[at].ptr()) ? now[at]
                    : value.tensor                             ? borrowed(THPVariableClass)
                                                               : value.reference);
    }
    found.append(py::make_tuple(guard.holder.reference, before, now));
  }
  return found;
}

py::list Snapshot::dicts() const {
  py::list found;
  for (const Guard& guard : guards_) {
    if (guard.kind != Kind::Dict) continue;
    std::vector<py::object> now;
    read_guarded(guard.kind, guard.holder.address, guard.detail.ptr(), now);
    found.append(py::make_tuple(guard.holder.reference, now));
  }
  return found;
}

bool Snapshot::Value::is(PyObject* object) const {
  return tensor ? THPVariable_Check(object) && THPVariable_Unpack(object).unsafeGetTensorImpl() ==
                                                   tensor->_unsafe_get_target()
                : address == object;
}

int Snapshot::traverse(visitproc visit, void* arg) const {
  for (const Guard& guard : guards_) {
    Py_VISIT(guard.holder.reference.ptr());
    Py_VISIT(guard.detail.ptr());
    for (const Value& value : guard.values) Py_VISIT(value.reference.ptr());
  }
  return 0;
}

}  // namespace cudagraph_ext::detail
