#include "dict_watch.h"

#include <unordered_map>
#include <utility>

namespace cudagraph_ext::detail {

bool is_named(PyObject* names, PyObject* key) {
  if (names == Py_None) return true;
  const bool is_text = PyUnicode_CheckExact(key);
  if (is_text && PyTuple_GET_SIZE(names) > 2 &&
      PySet_Contains(PyTuple_GET_ITEM(names, 2), key) == 1) {
    return false;
  }
  if (PyTuple_GET_ITEM(names, 0) == Py_None) return true;
  if (!is_text) return false;
  if (PySet_Contains(PyTuple_GET_ITEM(names, 0), key) == 1) return true;
  PyObject* prefixes = PyTuple_GET_ITEM(names, 1);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(prefixes); ++i) {
    PyObject* prefix = PyTuple_GET_ITEM(prefixes, i);
    if (PyUnicode_Tailmatch(key, prefix, 0, PY_SSIZE_T_MAX, -1) == 1) return true;
  }
  return false;
}

#if PY_VERSION_HEX >= 0x030C0000

namespace {

using Subscribers = std::vector<std::pair<DictWatch*, size_t>>;

std::unordered_map<PyObject*, Subscribers>& subscribers() {
  static auto* instance = new std::unordered_map<PyObject*, Subscribers>;
  return *instance;
}

int watcher = -1;

}  // namespace

void DictWatch::subscribe(size_t slot) {
  if (watcher < 0) {
    watcher = PyDict_AddWatcher([](PyDict_WatchEvent, PyObject* dict, PyObject* key, PyObject*) {
      const auto found = subscribers().find(dict);
      if (found == subscribers().end()) return 0;
      for (const auto& [watch, index] : found->second) watch->suspect(index, key);
      return 0;
    });
  }
  if (watcher < 0 || PyDict_Watch(watcher, slots_[slot].dict) < 0) throw py::error_already_set();
  subscribers()[slots_[slot].dict].emplace_back(this, slot);
}

void DictWatch::unsubscribe(size_t slot) {
  const auto found = subscribers().find(slots_[slot].dict);
  if (found == subscribers().end()) return;
  std::erase(found->second, std::pair(this, slot));
  if (!found->second.empty()) return;
  PyDict_Unwatch(watcher, found->first);
  subscribers().erase(found);
}

// Python 3.13.0 tells no watcher of a write to an instance's attribute, so there any may have
// changed.
const std::vector<size_t>& DictWatch::suspects() {
  if (Py_Version >> 8 == 0x030D00) [[unlikely]] {
    for (size_t slot = 0; slot < slots_.size(); ++slot) suspect(slot, nullptr);
  }
  return suspects_;
}

#else

namespace {

uint64_t version_of(PyObject* dict) {
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
}

}  // namespace

void DictWatch::subscribe(size_t slot) { slots_[slot].version = version_of(slots_[slot].dict); }

void DictWatch::unsubscribe(size_t) {}

const std::vector<size_t>& DictWatch::suspects() {
  for (size_t i = 0; i < slots_.size(); ++i) {
    const uint64_t version = version_of(slots_[i].dict);
    if (std::exchange(slots_[i].version, version) != version) suspect(i, nullptr);
  }
  return suspects_;
}

#endif

void DictWatch::clear() {
  for (size_t slot = 0; slot < slots_.size(); ++slot) unsubscribe(slot);
  slots_.clear();
  suspects_.clear();
}

size_t DictWatch::add(PyObject* dict, PyObject* names, uint32_t id) {
  slots_.push_back({dict, names, id});
  subscribe(slots_.size() - 1);
  return slots_.size() - 1;
}

void DictWatch::replace(size_t slot, PyObject* dict) {
  unsubscribe(slot);
  slots_[slot].dict = dict;
  subscribe(slot);
}

void DictWatch::suspect(size_t slot, PyObject* key) {
  Slot& watched = slots_[slot];
  const bool is_name = key != nullptr && PyUnicode_CheckExact(key);
  if (watched.suspect || (is_name && !is_named(watched.names, key))) return;
  watched.suspect = true;
  suspects_.push_back(slot);
}

void DictWatch::settle(size_t slot) {
  if (!std::exchange(slots_[slot].suspect, false)) return;
  if (suspects_.back() == slot) return suspects_.pop_back();
  std::erase(suspects_, slot);
}

}  // namespace cudagraph_ext::detail
