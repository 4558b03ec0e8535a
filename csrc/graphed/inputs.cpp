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
  const auto stand_in = [&](uint32_t i, c10::Storage storage, size_t bytes_in) {
    const at::Tensor& leader = staged[aliases_[i].leader];
    staged[i] = make_tensor(std::move(storage), Placement::of(*real[i].unsafeGetTensorImpl()),
                            static_cast<int64_t>(bytes_in / real[i].itemsize()),
                            real[i].is_inference(), leader.defined() ? &leader : nullptr);
  };
  for (Span& span : spans_) {
    const size_t padding = aliases_[span.leader].extent.begin % kAlignment;
    const c10::Storage storage = allocate_storage(padding + span.bytes);
    span.storage = storage.unsafeGetStorageImpl();
    span.address = address(storage_data(storage)) + padding;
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
  return staged;
}

void Inputs::settle(at::TensorList staged, const Footprint& footprint, bool opaque) {
  for (Span& span : spans_) {
    span.version_bumps = version_of(*staged[span.leader].unsafeGetTensorImpl());
    span.written = span.version_bumps > 0 || footprint.touched({span.address, 0}).written;
    span.copied_back = span.written || opaque;
  }
}

void Inputs::gather(at::TensorList real, Copies& copies) const {
  for (const Span& span : spans_) {
    copies.push_back({pointer(begin_of(real[span.leader])), pointer(span.address), span.bytes});
  }
}

void Inputs::scatter(at::TensorList real, Copies& copies) const {
  for (const Span& span : spans_) {
    if (!span.copied_back) continue;
    copies.push_back({pointer(span.address), pointer(begin_of(real[span.leader])), span.bytes});
  }
}

void Inputs::bump_versions(at::TensorList real) const {
  for (const Span& span : spans_) {
    if (span.version_bumps == 0) continue;
    // The tensors of a span may or may not share a counter, so all are read before any is set.
    c10::SmallVector<std::pair<const c10::TensorImpl*, uint32_t>, 4> versions;
    for (size_t i = 0; i < real.size(); ++i) {
      const c10::TensorImpl* tensor = real[i].unsafeGetTensorImpl();
      if (aliases_[i].leader == span.leader) versions.emplace_back(tensor, version_of(*tensor));
    }
    for (const auto& [tensor, version] : versions)
      set_version(*tensor, version + span.version_bumps);
  }
}

size_t Inputs::bytes() const {
  return std::accumulate(spans_.begin(), spans_.end(), size_t{0},
                         [](size_t sum, const Span& span) { return sum + span.bytes; });
}

}  // namespace cudagraph_ext::detail
