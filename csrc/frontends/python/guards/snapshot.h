#pragma once

#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "../../../wrapper/call.h"
#include "../held.h"
#include "dict_watch.h"
#include "guards.h"

namespace cudagraph_ext::detail {

/// What the guards on Python's own objects hold at one moment. It needs the GIL,
/// and runs no Python code while it compares.
class Snapshot {
 public:
  using Kind = GuardKind;

  explicit Snapshot(const py::list& guards);
  ~Snapshot() { let_go(); }
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;

  Match check();
  /// The guard, and the key in it if there is one, at which the last check failed.
  [[nodiscard]] py::tuple difference() const { return py::make_tuple(differing_, differing_key_); }
  /// Whether, as of the last check, a `functools` cache has gained results that it does not watch.
  [[nodiscard]] bool has_new_cache_entries() const { return new_cache_entries_; }
  /// Drops all that it holds; it never matches again.
  void let_go();
  /// Whether it watches this list, dict, set or object.
  [[nodiscard]] bool covers(PyObject* object) const;
  /// The same for dicts and sequences alone, and quick.
  [[nodiscard]] bool has_container(PyObject* object) const { return containers_.contains(object); }
  /// Each dict or sequence that holds other objects now, with its values before and now. A tensor
  /// that has lost its place is given as its class. Ask before a check, which may let go.
  [[nodiscard]] py::list rebound();
  /// Each dict, with the keys and values that it is watched for.
  [[nodiscard]] py::list dicts() const;
  int traverse(visitproc visit, void* arg) const;

 private:
  /// Tensors and instances are held weakly, so that they die when they would without a wrapper.
  struct Value {
    PyObject* address = nullptr;  ///< Null for a tensor.
    py::object reference;         ///< The object, or a weak reference to it.
    std::optional<WeakTensor> tensor;

    [[nodiscard]] bool is(PyObject* object) const;
    [[nodiscard]] bool is_weak() const { return reference.ptr() != address; }
  };

  struct Guard {
    Kind kind;
    Value holder;
    /// A dict's names, a slot's descriptor, whether an object's dict counts, or a cache's dict.
    py::object detail;
    bool shared;
    std::vector<Value> values;
    std::string bytes;
    size_t slot = 0;  ///< In `dicts_`, or of its first word in `words_`.
  };

  /// Most guards that are no dict are as they were while a word or two of memory are. A model has
  /// hundreds, which leave the processor's caches between calls, so a check reads only those words.
  struct Word {
    const void* at;
    const void* value;
    uint32_t guard;
  };

  [[nodiscard]] Value hold(PyObject* object) const;
  /// Still weakly for a tensor.
  [[nodiscard]] static Value hold_strongly(PyObject* object);
  void on_death(py::handle reference);
  Match compare_cache(Guard& guard);
  [[nodiscard]] c10::SmallVector<Word, 2> words_of(uint32_t index) const;
  void renew_words(uint32_t index);
  Match check_words();
  Match compare(uint32_t index, PyObject* object);
  Match compare(Value& old, PyObject* now);
  Match rebind(PyObject* old, PyObject* now);

  py::object on_death_;
  std::vector<Guard> guards_;
  std::vector<uint32_t> polled_;
  std::vector<Word> words_;
  std::unordered_map<PyObject*, uint32_t> containers_;
  DictWatch dicts_;
  std::vector<py::object> replaced_;  ///< Released after a check, since that may run any code.
  bool gone_ = false;
  bool checking_ = false;
  bool new_cache_entries_ = false;
  uint32_t differing_ = 0;
  py::object differing_key_ = py::none();
};

}  // namespace cudagraph_ext::detail
