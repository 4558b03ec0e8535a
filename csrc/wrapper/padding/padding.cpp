#include "padding.h"

#include <ATen/Dispatch.h>
#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>
#include <cstring>

namespace cudagraph_ext::detail {
namespace {

/// Eight bytes of elements with this value. Nothing for a type that a launch does not pad.
std::optional<uint64_t> fill_word(at::ScalarType dtype, double value) {
  if (value == 0) return 0;
  if (c10::isComplexType(dtype) || c10::isFloat8Type(dtype) ||
      c10::isBarebonesUnsignedType(dtype)) {
    return std::nullopt;
  }
  uint64_t word = 0;
  AT_DISPATCH_ALL_TYPES_AND3(at::kHalf, at::kBFloat16, at::kBool, dtype, "pad", [&] {
    const auto element = c10::Scalar(value).to<scalar_t>();
    for (size_t at = 0; at < sizeof word; at += sizeof element) {
      std::memcpy(reinterpret_cast<char*>(&word) + at, &element, sizeof element);
    }
  });
  return word;
}

std::span<const int64_t> span_of(c10::IntArrayRef sizes) { return {sizes.data(), sizes.size()}; }

}  // namespace

Padding::Padding(at::TensorList inputs, Extensions extensions, PaddedSizes sizes)
    : inputs_(inputs),
      extensions_(std::move(extensions)),
      sizes_(std::move(sizes)),
      shapes_(inputs.size()) {
  for (size_t input = 0; input < inputs.size(); ++input) {
    const c10::IntArrayRef given = inputs[input].sizes();
    for (size_t dim = 0; dim < given.size(); ++dim) {
      const auto* extension = std::ranges::find_if(extensions_, [&](const Extension& it) {
        return it.input == input && std::cmp_equal(it.dim, dim);
      });
      if (extension == extensions_.end()) {
        sizes_.given.push_back(given[dim]);
        sizes_.padded.push_back(given[dim]);
        continue;
      }
      if (!pads(input)) shapes_[input].assign(given.begin(), given.end());
      shapes_[input][dim] = sizes_.padded[extension->pad];
    }
  }
}

void Padding::add_to(Signature& signature) const {
  Tensors others;
  for (size_t input = 0; input < inputs_.size(); ++input) {
    signature.add(pads(input) ? 1 : 0);
    pads(input) ? signature.add_padded(inputs_[input], shapes_[input])
                : others.push_back(inputs_[input]);
  }
  signature.add_tensors(others);
}

at::Tensor Padding::padded(size_t input) const {
  const at::MemoryFormat format = inputs_[input].suggest_memory_format();
  at::Tensor tensor = inputs_[input];
  for (const Extension& extension : extensions_) {
    if (extension.input != input || sizes_.gap(extension.pad) == 0) continue;
    Shape widths(2 * (tensor.dim() - extension.dim), 0);
    widths.back() = sizes_.gap(extension.pad);
    tensor = at::constant_pad_nd(tensor, widths, extension.value);
  }
  // The graph has one input for each, laid out alike in every call.
  return tensor.is_same(inputs_[input]) ? tensor.clone(format) : tensor.contiguous(format);
}

std::optional<Box> Padding::box_for(size_t input) const {
  const at::Tensor& tensor = inputs_[input];
  if (!tensor.is_contiguous() || tensor.suggest_memory_format() != at::MemoryFormat::Contiguous) {
    return std::nullopt;
  }
  std::optional<double> value;
  for (const Extension& extension : extensions_) {
    if (extension.input != input) continue;
    if (value.value_or(extension.value) != extension.value) return std::nullopt;
    value = extension.value;
  }
  const auto fill = fill_word(tensor.scalar_type(), value.value());
  auto box = box_between(span_of(tensor.sizes()), span_of(shapes_[input]), tensor.itemsize());
  if (!fill || !box) return std::nullopt;
  box->fill = *fill;
  return box;
}

Tensors Padding::padded_inputs() const {
  Tensors tensors;
  for (size_t i = 0; i < inputs_.size(); ++i) tensors.push_back(pads(i) ? padded(i) : inputs_[i]);
  return tensors;
}

Tensors Padding::inputs_for_launch() const {
  Tensors tensors;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    tensors.push_back(pads(i) && !box_for(i) ? padded(i) : inputs_[i]);
  }
  return tensors;
}

Padding::Shape Padding::trimmed(size_t result, c10::IntArrayRef padded) const {
  Shape shape(padded.begin(), padded.end());
  for (size_t dim = 0; dim < shape.size(); ++dim) shape[dim] -= trims->excess(sizes_, result, dim);
  return shape;
}

void Padding::reshape(const CapturedCall& captured, at::TensorList given, Copies& gather,
                      Copies& scatter) {
  for (const Inputs::Span& span : captured.inputs.spans()) {
    if (!pads(span.leader)) continue;
    void* stand_in = pointer(span.address);
    if (given[span.leader].is_same(inputs_[span.leader])) {
      std::ranges::find(gather, stand_in, &Copy::to)->box = box_for(span.leader).value();
    }
    if (span.copied_back) std::ranges::find(scatter, stand_in, &Copy::from)->value = 0;
  }
  for (size_t result = 0; result < captured.result_count; ++result) {
    const Placement& placement = captured.outputs.placement(result);
    const Shape shape = trimmed(result, placement.sizes);
    if (shape == placement.sizes || !captured.outputs.is_solid(result)) continue;
    const size_t item_bytes = placement.dtype.itemsize();
    const auto box = box_between(span_of(placement.sizes), span_of(shape), item_bytes);
    if (!box) continue;
    Copy& copy = *std::ranges::find(scatter, placement.storage_data, &Copy::from);
    copy.box = *box;
    copy.value = c10::multiply_integers(shape) * item_bytes;
    compacted_.push_back(result);
  }
}

void Padding::trim(Tensors& results, at::TensorList given) const {
  const Tensors originals = results;
  const auto place_in = [](at::TensorList tensors, const at::Tensor& tensor) -> size_t {
    return std::ranges::find_if(tensors, [&](auto& it) { return it.is_same(tensor); }) -
           tensors.begin();
  };
  for (size_t i = 0; i < results.size(); ++i) {
    at::Tensor& result = results[i];
    if (!result.defined()) continue;
    if (const size_t input = place_in(given, result); input < given.size()) {
      result = inputs_[input];
    } else if (const size_t first = place_in(originals, result); first < i) {
      result = results[first];
    } else if (const Shape shape = trimmed(i, result.sizes()); std::ranges::count(compacted_, i)) {
      result.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
      result.storage().set_nbytes(result.nbytes());
    } else if (!result.sizes().equals(shape)) {
      result = leading_part(result, shape).clone();
    }
  }
}

at::Tensor leading_part(at::Tensor tensor, c10::IntArrayRef shape) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) != shape[dim]) tensor = tensor.narrow(dim, 0, shape[dim]);
  }
  return tensor;
}

}  // namespace cudagraph_ext::detail
