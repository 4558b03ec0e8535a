#include "operands.h"

#include <ATen/core/Tensor.h>
#include <c10/util/StringUtil.h>

namespace cudagraph_ext::detail {
namespace {

/// Torch hands a Python number to most operators as a tensor, which holds it at full width.
Operand unwrap_number(const at::Tensor& tensor) {
  const void* number = pointer(extent_of(*tensor.unsafeGetTensorImpl()).begin);
  switch (tensor.scalar_type()) {
    case at::kBool:
      return {*static_cast<const bool*>(number)};
    case at::kLong:
      return {*static_cast<const int64_t*>(number)};
    case at::kDouble:
      return {*static_cast<const double*>(number)};
    default:
      return {};
  }
}

Operand tensor_operand(const at::Tensor& tensor, Effect effect, BufferLog& buffers) {
  if (!tensor.defined()) return {};
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!is_plain(impl)) return {tensor.toString()};
  if (impl.is_wrapped_number() && tensor.is_cpu() && !tensor.is_neg()) {
    if (Operand number = unwrap_number(tensor); number != Operand()) return number;
  }
  return {View{buffers.number_of(impl.unsafe_storage()), impl.storage_offset(), impl.sizes().vec(),
               impl.strides().vec(), std::string(c10::getDtypeNames(tensor.scalar_type()).first),
               effect}};
}

}  // namespace

Operand to_operand(const c10::IValue& value, Effect effect, BufferLog& buffers) {
  if (value.isTensor()) return tensor_operand(value.toTensor(), effect, buffers);
  if (value.isNone()) return {};
  if (value.isBool()) return {value.toBool()};
  if (value.isInt()) return {value.toInt()};
  if (value.isDouble()) return {value.toDouble()};
  if (value.isString()) return {value.toStringRef()};
  if (value.isDevice()) return {value.toDevice().str()};
  if (value.isComplexDouble()) return {c10::str(value)};
  if (!value.isList()) return {value.tagKind()};
  std::vector<Operand> items;
  items.reserve(value.toListRef().size());
  for (const c10::IValue& item : value.toListRef())
    items.push_back(to_operand(item, effect, buffers));
  return {std::move(items)};
}

}  // namespace cudagraph_ext::detail
