#include "outputs.h"

#include <ATen/ops/empty.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include <algorithm>
#include <unordered_map>

namespace cudagraph_ext::detail {
namespace {

c10::Storage copy_of(const c10::Storage& on_cpu) {
  return at::empty({0}, at::kByte).set_(on_cpu).clone().storage();
}

}  // namespace

Outputs::Outputs(at::TensorList tensors, size_t first_lent, at::TensorList staged,
                 const Inputs& inputs, Tracer& tracer, bool copy_outside) {
  Allocations& allocations = tracer.allocations();
  const Footprint& footprint = tracer.footprint();
  std::unordered_map<const c10::TensorImpl*, uint32_t> seen;
  std::unordered_map<const c10::StorageImpl*, uint32_t> first_in;
  std::unordered_map<const c10::StorageImpl*, uint32_t> first_kept_in;
  for (uint32_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    Output& output = tensors_.emplace_back();
    if (!tensor.defined()) continue;
    const c10::Storage& storage = tensor.storage();
    output.placement = Placement::of(*tensor.unsafeGetTensorImpl());
    output.inference = tensor.is_inference();
    const auto input = std::ranges::find_if(staged, [&](auto& t) { return t.is_same(tensor); });
    const auto span =
        std::ranges::find(inputs.spans(), storage.unsafeGetStorageImpl(), &Inputs::Span::storage);
    const bool made = storage.nbytes() == 0 || first_in.contains(storage.unsafeGetStorageImpl()) ||
                      allocations.find(address(storage_data(storage))).bytes() > 0;
    if (const auto [first, fresh] = seen.emplace(tensor.unsafeGetTensorImpl(), i); !fresh) {
      output.kind = Kind::Repeated;
      output.index = first->second;
    } else if (input != staged.end()) {
      output.kind = Kind::Input;
      output.index = input - staged.begin();
    } else if (span != inputs.spans().end()) {
      output.kind = Kind::InputView;
      output.index = span->leader;
      output.bytes_in = output.placement.offset * static_cast<int64_t>(tensor.itemsize()) -
                        static_cast<int64_t>(span->address - address(storage_data(storage)));
    } else if (!tensor.is_cuda() || !(made || copy_outside)) {
      output.kind = !footprint.is_made(tensor)          ? Kind::Kept
                    : footprint.is_made_on_cpu(storage) ? Kind::CpuConstant
                                                        : Kind::KeptView;
      output.kept = tensor;
      output.sibling = first_kept_in.emplace(storage.unsafeGetStorageImpl(), i).first->second;
    } else {
      const auto [first, fresh] = first_in.emplace(storage.unsafeGetStorageImpl(), i);
      if (fresh) buffers_.push_back({storage_data(storage), storage.nbytes(), {}});
      output.kind = Kind::New;
      output.sibling = first->second;
      output.index = fresh ? buffers_.size() - 1 : tensors_[first->second].index;
      if (fresh && i >= first_lent && made && storage.nbytes() > 0) {
        if (!loan_) loan_ = std::make_unique<Loan>();
        buffers_[output.index].lent = loan_->add(storage);
        allocations.forget(address(storage_data(storage)));
      }
    }
  }
  find_bases(tensors);
}

// A change in place may give a base a history later, and its views must then follow.
void Outputs::find_bases(at::TensorList tensors) {
  for (uint32_t i = 0; i < tensors_.size(); ++i) {
    Output& output = tensors_[i];
    if (!tensors[i].defined() || !tensors[i].is_view()) continue;
    const auto* meta = torch::autograd::impl::get_view_autograd_meta(tensors[i]);
    if (tensors[i].requires_grad()) {
      // Autograd refuses a change in place to such a view, as to a part of a `split`.
      const auto creation = meta->get_creation_meta();
      if (output.kind != Kind::New || creation == torch::autograd::CreationMeta::DEFAULT) continue;
      output.base = {std::nullopt, output.placement, creation};
      has_views_ = true;
      continue;
    }
    const auto shares_buffer = [&](const Output& other) {
      return other.kind == Kind::New && other.sibling == output.sibling && &other != &output;
    };
    const bool shared = output.kind == Kind::New && !buffers_[output.index].lent &&
                        std::ranges::any_of(tensors_, shares_buffer);
    const at::Tensor& base = meta->get_backward_view().base_;
    if ((!shared && output.kind != Kind::InputView) || base.requires_grad() ||
        base.dtype() != tensors[i].dtype()) {
      continue;
    }
    const auto same = std::ranges::find_if(tensors, [&](auto& it) { return it.is_same(base); });
    output.base = {same == tensors.end() || !shared
                       ? std::nullopt
                       : std::optional<uint32_t>(same - tensors.begin()),
                   Placement::of(*base.unsafeGetTensorImpl()), meta->get_creation_meta()};
    has_views_ = true;
  }
}

void Outputs::restore_views(Tensors& built, at::TensorList inputs) const {
  std::unordered_map<uint32_t, at::Tensor> hidden_bases;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const Output& output = tensors_[i];
    if (output.kind == Kind::Repeated) built[i] = built[output.index];
    if (!output.base) continue;
    at::Tensor base = output.kind == Kind::InputView ? inputs[output.index]
                      : output.base->output          ? built[*output.base->output]
                                                     : hidden_bases[output.index];
    if (!base.defined()) {
      base = hidden_bases[output.index] =
          make_tensor(built[i].storage(), output.base->placement, output.base->placement.offset,
                      false, &built[i]);
    }
    built[i] = torch::autograd::as_view(base, built[i], true, true, nullptr, nullptr,
                                        output.base->creation);
  }
}

Outputs::Storages Outputs::allocate(Copies& copies) const {
  Storages storages;
  for (const Buffer& buffer : buffers_) {
    if (buffer.lent) {
      storages.emplace_back();
      continue;
    }
    const c10::Storage& fresh = storages.emplace_back(allocate_storage(buffer.bytes));
    if (buffer.bytes > 0) copies.push_back({buffer.address, fresh.mutable_data(), buffer.bytes});
  }
  return storages;
}

Tensors Outputs::build(const Storages& storages, at::TensorList inputs) const {
  Tensors built;
  built.reserve(tensors_.size());
  for (const Output& output : tensors_) {
    const Placement& placement = output.placement;
    const at::Tensor* sibling = output.sibling < built.size() ? &built[output.sibling] : nullptr;
    switch (output.kind) {
      case Kind::New:
        built.push_back(make_tensor(storages[output.index]
                                        ? storages[output.index]
                                        : loan_->block(*buffers_[output.index].lent),
                                    placement, placement.offset, output.inference, sibling));
        break;
      case Kind::Repeated:
        built.push_back(at::Tensor(built[output.index]));
        break;
      case Kind::Input:
        built.push_back(inputs[output.index]);
        break;
      case Kind::InputView: {
        const at::Tensor& base = inputs[output.index];
        const int64_t bytes = base.storage_offset() * base.element_size() + output.bytes_in;
        built.push_back(make_tensor(base.storage(), placement,
                                    bytes / static_cast<int64_t>(placement.dtype.itemsize()),
                                    output.inference, &base));
        break;
      }
      case Kind::Kept:
        built.push_back(output.kept);
        break;
      case Kind::KeptView:
        built.push_back(output.kept.detach());
        break;
      case Kind::CpuConstant:
        built.push_back(
            make_tensor(sibling != nullptr ? sibling->storage() : copy_of(output.kept.storage()),
                        placement, placement.offset, output.inference, sibling));
        break;
    }
  }
  if (has_views_) restore_views(built, inputs);
  return built;
}

bool Outputs::excuse(size_t output, const at::Tensor& tensor) const {
  const auto block = is_new(output) ? buffers_[tensors_[output].index].lent : std::nullopt;
  const bool lent =
      block && loan_->block(*block).is_alias_of(tensor.unsafeGetTensorImpl()->unsafe_storage());
  if (lent) loan_->excuse(*block);
  return lent;
}

at::Tensor Outputs::lent(size_t index) const {
  const Output& output = tensors_[index];
  const auto block = is_new(index) ? buffers_[output.index].lent : std::nullopt;
  if (!block) return {};
  return make_tensor(loan_->block(*block), output.placement, output.placement.offset, false);
}

Copy Outputs::refill(size_t output, const at::Tensor& tensor) const {
  const Buffer& buffer = buffers_[tensors_[output].index];
  return {storage_data(tensor.storage()), const_cast<void*>(buffer.address), buffer.bytes};
}

bool Outputs::is_passed_through(size_t index) const {
  const Output& output = tensors_[index];
  return output.kind == Kind::Input || output.kind == Kind::Kept || output.kind == Kind::Repeated;
}

std::optional<size_t> Outputs::viewed_input(size_t index) const {
  const Output& output = tensors_[index];
  return output.kind == Kind::InputView ? std::optional<size_t>(output.index) : std::nullopt;
}

bool Outputs::is_solid(size_t index) const {
  const Output& output = tensors_[index];
  const auto shares_buffer = [&](const Output& other) {
    return other.kind == Kind::New && other.index == output.index;
  };
  const Placement& placement = output.placement;
  return is_new(index) && !buffers_[output.index].lent && placement.offset == 0 &&
         std::ranges::equal(placement.strides, c10::contiguous_strides(placement.sizes)) &&
         std::ranges::count_if(tensors_, shares_buffer) == 1;
}

std::vector<Access> Outputs::reads() const {
  std::vector<Access> reads;
  for (const Buffer& buffer : buffers_) {
    const uintptr_t begin = address(buffer.address);
    if (buffer.bytes > 0) reads.push_back({begin, begin + buffer.bytes, Use::Read});
  }
  return reads;
}

}  // namespace cudagraph_ext::detail
