#pragma once

#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "../graphed/call.h"
#include "dict_watch.h"
#include "held.h"

namespace cudagraph_ext::detail {

/// The contents, at one moment, of the places that `_state.State` found. It needs the GIL, and
/// runs no Python code while it compares.
class Snapshot {
 public:
  /// The same numbers as in `_places.py`.
  enum class Kind : uint8_t { Dict, Sequence, Cell, ContextVar, Slot, ThreadDict, Object, Buffer };

  /// `places` is a list of (kind, object, detail, whether it is reached in more than one way).
  explicit Snapshot(const py::list& places);

  Match check();
  /// The place, and the key in it if there is one, at which the last check failed.
  [[nodiscard]] py::tuple difference() const { return py::make_tuple(differing_, differing_key_); }
  /// Drops all that it holds; it never matches again.
  void let_go();
  /// Whether it watches this list, dict, set or object.
  [[nodiscard]] bool covers(PyObject* object) const;
  int traverse(visitproc visit, void* arg) const;

 private:
  /// A tensor is held weakly, so that a replaced weight is freed.
  struct Value {
    py::object object;
    std::optional<WeakTensor> tensor;

    explicit Value(PyObject* value);
  };

  struct Place {
    Kind kind;
    py::object object;
    py::object detail;  ///< A dict's names, a slot's descriptor, or an object's own dict.
    bool shared;
    std::vector<Value> values;
    std::string bytes;
    size_t slot = 0;  ///< In `dicts_`, or of its first word in `words_`.
  };

  /// Most places that are no dict are as they were while a word or two of memory are. A model has
  /// hundreds, which leave the processor's caches between calls, so a check reads only those words.
  struct Word {
    const void* at;
    const void* value;
    uint32_t place;
  };

  [[nodiscard]] c10::SmallVector<Word, 2> words_of(uint32_t index) const;
  void renew_words(uint32_t index);
  Match check_words();
  static void read(const Place& place, PyObject* object, std::vector<py::object>& values);
  Match compare(uint32_t index, PyObject* object);
  Match compare(Value& old, PyObject* now);
  Match rebind(PyObject* old, PyObject* now);

  std::vector<Place> places_;
  std::vector<uint32_t> polled_;
  std::vector<Word> words_;
  std::unordered_map<PyObject*, uint32_t> containers_;
  DictWatch dicts_;
  std::vector<py::object> replaced_;  ///< Released after a check, since that may run any code.
  bool gone_ = false;
  uint32_t differing_ = 0;
  py::object differing_key_ = py::none();
};

}  // namespace cudagraph_ext::detail
