#include "script_value.h"

#include <ATen/core/jit_type.h>

#include <bit>

namespace cudagraph_ext::detail {
namespace {

enum Kind : int64_t {
  kNone,
  kTensor,
  kUndefinedTensor,
  kBool,
  kInt,
  kDouble,
  kComplex,
  kString,
  kDevice,
  kEnum,
  kTuple,
  kList,
  kDict,
  kObject,
  kUnsupported,
};

/// Returns false if `value` is not a plain value.
bool add_plain(const c10::IValue& value, Signature& signature) {
  if (value.isNone()) {
    signature.add(kNone);
  } else if (value.isBool()) {
    signature.add(kBool);
    signature.add(value.toBool());
  } else if (value.isInt()) {
    signature.add(kInt);
    signature.add_quantity(value.toInt());
  } else if (value.isDouble()) {
    signature.add(kDouble);
    signature.add_quantity(std::bit_cast<int64_t>(value.toDouble()));
  } else if (value.isComplexDouble()) {
    signature.add(kComplex);
    signature.add_quantity(std::bit_cast<int64_t>(value.toComplexDouble().real()));
    signature.add_quantity(std::bit_cast<int64_t>(value.toComplexDouble().imag()));
  } else if (value.isString()) {
    signature.add(kString);
    signature.add(value.toStringView());
  } else if (value.isDevice()) {
    signature.add(kDevice);
    signature.add(static_cast<int64_t>(value.toDevice().type()));
    signature.add(value.toDevice().index());
  } else if (value.isEnum()) {
    signature.add(kEnum);
    signature.add(value.toEnumHolder()->qualifiedClassName());
    signature.add(value.toEnumHolder()->name());
  } else {
    return false;
  }
  return true;
}

}  // namespace

void flatten(const c10::IValue& value, Signature& signature, Tensors& tensors, Remainder& remainder,
             int depth) {
  auto refuse = [&](std::string what) {
    signature.add(kUnsupported);
    remainder.unsupported = std::move(what);
  };
  auto add_all = [&](Kind kind, c10::ArrayRef<c10::IValue> items) {
    signature.add(kind);
    signature.add(std::ssize(items));
    for (const auto& item : items) flatten(item, signature, tensors, remainder, depth + 1);
  };

  if (!remainder.unsupported.empty()) return;
  if (value.isTensor()) {
    const bool defined = value.toTensor().defined();
    signature.add(defined ? kTensor : kUndefinedTensor);
    if (defined) tensors.push_back(value.toTensor());
  } else if (value.isObject()) {
    remainder.objects.push_back(&value.toObjectRef());
    signature.add(kObject);
    signature.add_quantity(reinterpret_cast<intptr_t>(remainder.objects.back()));
  } else if (depth > kScriptDepthLimit) {
    refuse(c10::str("a value that contains itself or nests deeper than ", kScriptDepthLimit));
  } else if (value.isTuple()) {
    add_all(kTuple, value.toTupleRef().elements().asArrayRef());
  } else if (value.isList()) {
    add_all(kList, value.toListRef());
  } else if (value.isGenericDict()) {
    const auto dict = value.toGenericDict();
    signature.add(kDict);
    signature.add(std::ssize(dict));
    for (const auto& entry : dict) {
      if (!add_plain(entry.key(), signature)) return refuse("a dict whose keys are tensors");
      flatten(entry.value(), signature, tensors, remainder, depth + 1);
    }
  } else if (!add_plain(value, signature)) {
    refuse("a value of type " + value.tagKind());
  }
}

c10::IValue with_tensors(const c10::IValue& value, c10::function_ref<at::Tensor()> next) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(next()) : value;
  if (value.isTuple()) {
    const auto& tuple = value.toTupleRef();
    std::vector<c10::IValue> items;
    items.reserve(tuple.size());
    for (const auto& item : tuple.elements()) items.push_back(with_tensors(item, next));
    // Plain tuples get their type too: one without it would work it out on first use, and threads
    // share the copy that serves as a result's shape.
    return c10::ivalue::Tuple::createNamed(std::move(items), c10::TypePtr(tuple.type()));
  }
  if (value.isList()) {
    c10::impl::GenericList list(value.toList().elementType());
    list.reserve(value.toListRef().size());
    for (const auto& item : value.toListRef()) list.push_back(with_tensors(item, next));
    return list;
  }
  if (value.isGenericDict()) {
    const auto original = value.toGenericDict();
    c10::impl::GenericDict dict(original.keyType(), original.valueType());
    for (const auto& entry : original) dict.insert(entry.key(), with_tensors(entry.value(), next));
    return dict;
  }
  return value;
}

}  // namespace cudagraph_ext::detail
