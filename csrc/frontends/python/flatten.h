#pragma once

#include <functional>
#include <span>
#include <unordered_map>
#include <vector>

#include "../../wrapper/call.h"
#include "held.h"

namespace cudagraph_ext::detail {

using Objects = c10::SmallVector<py::object, 2>;

/// The containers among some values, but for plain tuples, by their places in an outline.
using Containers = std::unordered_map<size_t, py::object>;

/// Python values with their tensors taken out, in prefix order.
class Outline : public ResultShape, public Held {
 public:
  enum class Kind : uint8_t { Tensor, Constant, Argument, Given, Again, Tuple, List, Dict, Other };

  struct Item {
    Kind kind;
    size_t count =
        0;  ///< Of its children; or which argument, given container or earlier item it is.
    py::object object;  ///< The constant, or another container's type.
  };

  /// Returns a tuple of the values. `arguments` are the objects among a call's arguments, and
  /// `given` the containers.
  [[nodiscard]] py::tuple build(at::TensorList tensors, std::span<const py::object> arguments,
                                Containers* made = nullptr,
                                const Containers* given = nullptr) const;
  [[nodiscard]] bool equals(const ResultShape& other) const override;
  int traverse(visitproc visit, void* arg) const override;

  std::vector<Item> items;
  size_t values = 0;
};

/// Takes Python values apart. Throws Refusal for one that is too deep or too large, or for a
/// result that could not be made again.
class Flattener {
 public:
  static constexpr int kMaxDepth = 64;
  static constexpr size_t kMaxItems = 100'000;

  /// For arguments: all but the tensors go into `signature`, and any object that is neither a
  /// container nor a plain value into `objects`.
  Flattener(Tensors& tensors, Signature& signature, Objects& objects)
      : tensors_(tensors), signature_(&signature), objects_(objects) {}
  /// For a result. `existed` tells the objects that the call did not make, beside `objects`.
  Flattener(Tensors& tensors, Objects& objects, std::function<bool(PyObject*)> existed)
      : tensors_(tensors), objects_(objects), existed_(std::move(existed)) {}

  void add(PyObject* value) {
    visit(value, 0);
    if (outline != nullptr) ++outline->values;
  }

  // These two are filled if they are set.
  Outline* outline = nullptr;
  Containers* containers = nullptr;
  PyObject* opened_types = nullptr;  ///< A set of more classes that count as containers.
  /// For a result: the places of the containers among the arguments.
  std::unordered_map<PyObject*, size_t> given;
  bool found_subclass = false;

 private:
  void visit(PyObject* value, int depth);
  bool visit_plain(PyObject* value);
  bool visit_known(PyObject* value);
  void visit_other(PyObject* value, int depth);
  void emit(Outline::Kind kind, size_t count = 0, PyObject* object = nullptr);

  Tensors& tensors_;
  Signature* signature_ = nullptr;
  Objects& objects_;
  std::function<bool(PyObject*)> existed_;
  size_t items_ = 0;
  size_t emitted_ = 0;
  /// A result's containers that are complete. They are held so that their addresses stay theirs.
  std::unordered_map<PyObject*, std::pair<size_t, py::object>> finished_;
};

}  // namespace cudagraph_ext::detail
