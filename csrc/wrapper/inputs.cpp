#include "inputs.h"

#include <algorithm>
#include <numeric>

namespace cudagraph_ext::detail {
namespace {

uintptr_t begin_of(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return address(storage_data(impl.unsafe_storage())) + impl.storage_offset() * impl.itemsize();
}

}  // namespace

c10::SmallVector<Alias, 4> find_aliases(at::TensorList tensors) {
  c10::SmallVector<Alias, 4> aliases;
  c10::SmallVector<uint32_t, 16> order;
  for (uint32_t i = 0; i < tensors.size(); ++i) {
    aliases.push_back({extent_of(*tensors[i].unsafeGetTensorImpl()), i, i});
    order.push_back(i);
  }
  std::ranges::sort(order, {}, [&](uint32_t i) { return std::pair(aliases[i].extent.begin, i); });
  uintptr_t end = 0;
  for (size_t at = 0, first = 0; at < order.size(); ++at) {
    Alias& alias = aliases[order[at]];
    if (alias.extent.begin >= end) first = at;
    end = std::max(end, alias.extent.end);
    alias.leader = order[first];
    for (size_t back = at; back-- > 0 && aliases[order[back]].extent.begin == alias.extent.begin;) {
      if (tensors[order[back]].is_same(tensors[order[at]])) alias.twin = order[back];
    }
  }
  return aliases;
}

Inputs::Inputs(at::TensorList real) : aliases_(find_aliases(real)) {
  std::vector<uintptr_t> ends(real.size());
  for (const Alias& alias : aliases_) {
    ends[alias.leader] = std::max(ends[alias.leader], alias.extent.end);
  }
  for (uint32_t i = 0; i < real.size(); ++i) {
    if (ends[i] != 0) spans_.push_back({i, ends[i] - aliases_[i].extent.begin});
  }
}

std::vector<Extent> Inputs::extents(at::TensorList real) const {
  std::vector<Extent> extents;
  extents.reserve(spans_.size());
  for (const Span& span : spans_) {
    extents.push_back({begin_of(real[span.leader]), begin_of(real[span.leader]) + span.bytes});
  }
  return extents;
}

Tensors Inputs::stage(at::TensorList real, Footprint& footprint) {
  Tensors staged(real.size());
  // Each counts versions by itself, as tensors in one storage may. The real ones add the counts up.
  const auto stand_in = [&](uint32_t i, c10::Storage storage, size_t bytes_in) {
    staged[i] =
        make_tensor(std::move(storage), Placement::of(*real[i].unsafeGetTensorImpl()),
                    static_cast<int64_t>(bytes_in / real[i].itemsize()), real[i].is_inference());
    set_version(*staged[i].unsafeGetTensorImpl(), version_of(*real[i].unsafeGetTensorImpl()));
  };
  for (Span& span : spans_) {
    const size_t padding = aliases_[span.leader].extent.begin % kAlignment;
    const at::Tensor& leader = real[span.leader];
    const bool solid = leader.is_non_overlapping_and_dense() && leader.nbytes() == span.bytes;
    const size_t to_original = (span.bytes + kAlignment - 1) / kAlignment * kAlignment;
    const c10::Storage storage = allocate_storage(padding + span.bytes + (solid ? 0 : to_original));
    span.storage = storage.unsafeGetStorageImpl();
    span.address = address(storage_data(storage)) + padding;
    span.original = solid ? 0 : span.address + to_original;
    footprint.declare({span.address, span.address + span.bytes});
    stand_in(span.leader, storage, padding);
  }
  for (uint32_t i = 0; i < real.size(); ++i) {
    const Alias& alias = aliases_[i];
    if (staged[i].defined()) continue;
    if (alias.twin != i) {
      staged[i] = staged[alias.twin];
    } else if (alias.extent.bytes() == 0) {
      stand_in(i, allocate_storage(0), 0);
    } else {
      const uintptr_t first = aliases_[alias.leader].extent.begin;
      stand_in(i, staged[alias.leader].storage(), first % kAlignment + alias.extent.begin - first);
    }
  }
  for (const at::Tensor& tensor : staged) {
    first_versions_.push_back(version_of(*tensor.unsafeGetTensorImpl()));
  }
  footprint.declare_inputs(staged);
  return staged;
}

void Inputs::settle(at::TensorList staged, const Footprint& footprint, bool opaque) {
  version_bumps_.clear();
  for (uint32_t i = 0; i < staged.size(); ++i) {
    const uint32_t bumps = version_of(*staged[i].unsafeGetTensorImpl()) - first_versions_[i];
    if (bumps > 0 && aliases_[i].twin == i) version_bumps_.emplace_back(i, bumps);
  }
  for (Span& span : spans_) {
    span.written = footprint.touched({span.address, 0}).written ||
                   std::ranges::any_of(version_bumps_, [&](const auto& bumped) {
                     return aliases_[bumped.first].leader == span.leader;
                   });
    span.copied_back = span.written || opaque;
  }
}

void Inputs::join(at::TensorList staged, at::TensorList real) const {
  for (const Span& span : spans_) {
    at::DataPtr& data =
        staged[span.leader].storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
    void* begin = pointer(begin_of(real[span.leader]) - (span.address - address(data.get())));
    // Both blocks stay: a launch may still be using the stand-in's.
    using Owners = std::pair<c10::Storage, at::DataPtr>;
    const at::Device device = data.device();
    auto* owners = new Owners(real[span.leader].storage(), std::move(data));
    data = at::DataPtr(
        begin, owners, [](void* it) { delete static_cast<Owners*>(it); }, device);
  }
}

void Inputs::gather(at::TensorList real, Copies& copies) const {
  for (const Span& span : spans_) {
    const void* from = pointer(begin_of(real[span.leader]));
    copies.push_back({from, pointer(span.address), span.bytes});
    if (span.original != 0 && span.copied_back) {
      copies.push_back({from, pointer(span.original), span.bytes});
    }
  }
}

std::optional<Copy> Inputs::gather_one(at::TensorList real, size_t input) const {
  const auto span = std::ranges::find(spans_, aliases_[input].leader, &Span::leader);
  if (span == spans_.end()) return std::nullopt;
  return Copy{pointer(begin_of(real[span->leader])), pointer(span->address), span->bytes};
}

void Inputs::scatter(at::TensorList real, Copies& copies) const {
  for (const Span& span : spans_) {
    if (!span.copied_back) continue;
    copies.push_back({pointer(span.address), pointer(begin_of(real[span.leader])), span.bytes,
                      pointer(span.original)});
  }
}

void Inputs::bump_versions(at::TensorList real) const {
  for (const auto& [input, bumps] : version_bumps_) {
    const c10::TensorImpl& tensor = *real[input].unsafeGetTensorImpl();
    set_version(tensor, version_of(tensor) + bumps);
  }
}

size_t Inputs::bytes() const {
  return std::accumulate(spans_.begin(), spans_.end(), size_t{0},
                         [](size_t sum, const Span& span) { return sum + span.bytes; });
}

}  // namespace cudagraph_ext::detail
