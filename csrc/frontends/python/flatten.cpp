#include "flatten.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <bit>

#include "code_roles.h"

namespace cudagraph_ext::detail {
namespace {

using Kind = Outline::Kind;

/// What `_guards.containers.classify` says of a type.
enum class Nature : uint8_t { Value, Container, Object, Singleton };

Nature nature_of(PyObject* value) {
  static const py::handle classify = package_name("_guards.containers", "classify");
  return static_cast<Nature>(classify(py::type::handle_of(value)).cast<int>());
}

/// A stand-in would lack them. Dynamo marks the tensors that it sees, for itself alone.
bool has_attributes(PyObject* tensor) {
  PyObject* const* attributes = _PyObject_GetDictPtr(tensor);
  if (attributes == nullptr || *attributes == nullptr) return false;
  PyObject* key = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(*attributes, &at, &key, nullptr) != 0;) {
    if (!PyUnicode_Check(key) || !utf8(key).starts_with("_dynamo_")) return true;
  }
  return false;
}

std::string_view text_of(PyObject* text) {
  return {static_cast<const char*>(PyUnicode_DATA(text)),
          static_cast<size_t>(PyUnicode_GET_LENGTH(text) * PyUnicode_KIND(text))};
}

class Builder {
 public:
  Builder(const Outline& outline, at::TensorList tensors, std::span<const py::object> arguments,
          const Containers* given)
      : items_(outline.items), tensors_(tensors), arguments_(arguments), given_(given) {}

  py::object next() {
    const size_t index = at_++;
    const Outline::Item& item = items_[index];
    switch (item.kind) {
      case Kind::Tensor:
        return owned(THPVariable_Wrap(tensors_[tensor_++]));
      case Kind::Constant:
        return item.object;
      case Kind::Argument:
        return arguments_[item.count];
      case Kind::Given:
        return given_->at(item.count);
      case Kind::Again:
        return made_.at(item.count);
      case Kind::Tuple:
        return sequence<py::tuple>(item.count);
      case Kind::List:
        return made_[index] = sequence<py::list>(item.count);
      case Kind::Dict: {
        const py::dict dict;
        for (size_t i = 0; i < item.count; ++i) {
          const py::object key = next();
          dict[key] = next();
        }
        return made_[index] = dict;
      }
      case Kind::Other:
        break;
    }
    static const py::handle put_together = package_name("_guards.containers", "put_together");
    const py::object parts = next();
    return made_[index] = put_together(item.object, parts);
  }

  Containers take_made() { return std::move(made_); }

  template <class Sequence>
  Sequence sequence(size_t count) {
    Sequence result(count);
    for (size_t i = 0; i < count; ++i) result[i] = next();
    return result;
  }

 private:
  const std::vector<Outline::Item>& items_;
  at::TensorList tensors_;
  std::span<const py::object> arguments_;
  const Containers* given_;
  size_t at_ = 0;
  size_t tensor_ = 0;
  Containers made_;
};

}  // namespace

py::tuple Outline::build(at::TensorList tensors, std::span<const py::object> arguments,
                         Containers* made, const Containers* given) const {
  Builder builder(*this, tensors, arguments, given);
  auto built = builder.sequence<py::tuple>(values);
  if (made != nullptr) *made = builder.take_made();
  return built;
}

bool Outline::equals(const ResultShape& other) const {
  const auto same = [](const Item& one, const Item& another) {
    return one.kind == another.kind && one.count == another.count &&
           (one.object.is(another.object) || one.object.equal(another.object));
  };
  return std::ranges::equal(items, static_cast<const Outline&>(other).items, same);
}

int Outline::traverse(visitproc visit, void* arg) const {
  for (const Item& item : items) Py_VISIT(item.object.ptr());
  return 0;
}

void Flattener::emit(Kind kind, size_t count, PyObject* object) {
  if (signature_ != nullptr) {
    signature_->add(static_cast<int64_t>(count << 8) | static_cast<int64_t>(kind));
    if (object != nullptr) signature_->add(static_cast<int64_t>(address(Py_TYPE(object))));
  }
  ++emitted_;
  if (outline != nullptr) outline->items.push_back({kind, count, borrowed(object)});
}

void Flattener::visit(PyObject* value, int depth) {
  if (THPVariable_CheckExact(value)) {
    tensors_.push_back(THPVariable_Unpack(value));
    found_subclass |= signature_ != nullptr && has_attributes(value);
    const bool dressed =
        existed_ && (Py_TYPE(value) != reinterpret_cast<PyTypeObject*>(THPVariableClass) ||
                     has_attributes(value));
    if (dressed && !existed_(value)) {
      throw Refusal{because("returns a new Parameter, or a tensor with attributes of its own",
                            "Return a plain tensor, and the rest beside it.")};
    }
    return emit(Kind::Tensor);
  }
  if (depth > kMaxDepth || ++items_ > kMaxItems) [[unlikely]] {
    throw Refusal{
        because(c10::str(signature_ != nullptr ? "is given an argument" : "returns a result",
                         " that contains itself, nests deeper than ", kMaxDepth,
                         " levels or has over ", kMaxItems, " items"),
                "Pass and return tensors in plain, shallow containers.")};
  }
  if (visit_plain(value) || (existed_ && visit_known(value))) return;
  const size_t index = emitted_;
  if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
    emit(PyTuple_CheckExact(value) ? Kind::Tuple : Kind::List, PySequence_Fast_GET_SIZE(value));
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
      visit(PySequence_Fast_GET_ITEM(value, i), depth + 1);
    }
  } else if (PyDict_CheckExact(value)) {
    emit(Kind::Dict, PyDict_GET_SIZE(value));
    for (const auto& [key, item] : py::reinterpret_borrow<py::dict>(value)) {
      visit(key.ptr(), depth + 1);
      visit(item.ptr(), depth + 1);
    }
  } else {
    visit_other(value, depth);
  }
  // Any other container is followed by its parts.
  const bool made = PyList_CheckExact(value) || PyDict_CheckExact(value) ||
                    (!PyTuple_CheckExact(value) && emitted_ > index + 1);
  if (made && existed_ && outline != nullptr) finished_.try_emplace(value, index, borrowed(value));
  if (made && containers != nullptr) containers->emplace(index, borrowed(value));
}

bool Flattener::visit_plain(PyObject* value) {
  int overflow = 0;
  const int64_t integer =
      PyLong_CheckExact(value) ? PyLong_AsLongLongAndOverflow(value, &overflow) : 0;
  const bool number = PyFloat_CheckExact(value) || (PyLong_CheckExact(value) && overflow == 0);
  if (!number && value != Py_None && !PyBool_Check(value) && !PyUnicode_CheckExact(value)) {
    return false;
  }
  emit(Kind::Constant, 0, value);
  if (signature_ == nullptr) return true;
  if (PyUnicode_CheckExact(value)) {
    signature_->add(PyUnicode_KIND(value));
    signature_->add(text_of(value));
  } else if (number) {
    signature_->add_quantity(
        PyFloat_CheckExact(value) ? std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value)) : integer);
  } else {
    signature_->add(value == Py_True ? 1 : 0);
  }
  return true;
}

/// A result's object that a replay must return as itself and not as a copy.
bool Flattener::visit_known(PyObject* value) {
  const auto* argument = std::ranges::find(objects_, value, [](auto& it) { return it.ptr(); });
  if (argument != objects_.end()) {
    emit(Kind::Argument, argument - objects_.begin());
  } else if (const auto place = given.find(value); place != given.end()) {
    emit(Kind::Given, place->second);
  } else if (const auto earlier = finished_.find(value); earlier != finished_.end()) {
    emit(Kind::Again, earlier->second.first);
  } else if (!PyTuple_CheckExact(value) && existed_(value)) {
    emit(Kind::Constant, 0, value);
  } else {
    return false;
  }
  return true;
}

void Flattener::visit_other(PyObject* value, int depth) {
  static const py::handle take_apart = package_name("_guards.containers", "take_apart");
  found_subclass |= THPVariable_Check(value);
  const bool opened =
      opened_types != nullptr &&
      PySet_Contains(opened_types, reinterpret_cast<PyObject*>(Py_TYPE(value))) == 1;
  const Nature nature = opened ? Nature::Container : nature_of(value);
  if (nature == Nature::Value) {
    emit(Kind::Constant, 0, value);
    if (signature_ == nullptr) return;
    signature_->add(text_of(py::repr(value).ptr()));
    // A float's repr may be rounded.
    if (PyFloat_Check(value) ||
        std::string_view(Py_TYPE(value)->tp_name).starts_with("numpy.float")) {
      signature_->add(std::bit_cast<int64_t>(PyFloat_AsDouble(value)));
    }
  } else if (signature_ != nullptr && nature != Nature::Container) {
    emit(Kind::Argument, objects_.size());
    signature_->add(static_cast<int64_t>(address(Py_TYPE(value))));
    objects_.push_back(borrowed(value));
  } else if (nature == Nature::Singleton) {
    emit(Kind::Constant, 0, value);
  } else {
    const py::object parts = take_apart(py::handle(value), signature_ == nullptr);
    if (parts.is_none()) {
      throw Refusal{because(
          c10::str("returns a new ", Py_TYPE(value)->tp_name, ", which cannot be made again"),
          "Return tensors, numbers, containers or plain Python objects.")};
    }
    emit(Kind::Other, 0, py::type::handle_of(value).ptr());
    if (signature_ != nullptr) signature_->add(static_cast<int64_t>(address(Py_TYPE(value))));
    // The parts are a tuple of lists and dicts; only what is in those counts as a level.
    visit(parts.ptr(), depth - 1);
  }
}

}  // namespace cudagraph_ext::detail
