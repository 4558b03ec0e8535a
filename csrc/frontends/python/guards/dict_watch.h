#pragma once

#include <cstdint>
#include <vector>

#include "../held.h"

namespace cudagraph_ext::detail {

/// Whether a dict's key matters. `names` is None for all, or a set of names and a tuple of the
/// prefixes of more. There the set may be None for all, and a third item has the keys that do not.
bool is_named(PyObject* names, PyObject* key);

/// Tells which of some dicts may have changed. With Python 3.12 or later that costs nothing while
/// none has, except in 3.13.0; before, it reads each one's version tag. Use it with the GIL, and
/// keep the dicts and their names alive.
class DictWatch {
 public:
  DictWatch() = default;
  ~DictWatch() { clear(); }
  DictWatch(const DictWatch&) = delete;
  DictWatch& operator=(const DictWatch&) = delete;

  /// `names` is as for `is_named`. Returns a slot.
  size_t add(PyObject* dict, PyObject* names, uint32_t id);
  void clear();
  void replace(size_t slot, PyObject* dict);

  /// The slots whose dicts may have changed since they were last `settle`d.
  [[nodiscard]] const std::vector<size_t>& suspects();
  void settle(size_t slot);
  [[nodiscard]] uint32_t id(size_t slot) const { return slots_[slot].id; }

 private:
  struct Slot {
    PyObject* dict;
    PyObject* names;
    uint32_t id;
    uint64_t version = 0;
    bool suspect = false;
  };

  void subscribe(size_t slot);
  void unsubscribe(size_t slot);
  void suspect(size_t slot, PyObject* key);

  std::vector<Slot> slots_;
  std::vector<size_t> suspects_;
};

}  // namespace cudagraph_ext::detail
