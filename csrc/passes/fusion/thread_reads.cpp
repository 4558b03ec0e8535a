// Where a thread gets an element from: a primitive of its group, or memory.

#include <algorithm>
#include <utility>

#include "thread.h"
#include "views.h"

namespace cudagraph_ext::detail {
namespace {

/// Whether each digit of its offset adds to one coordinate, with nothing carried to the next.
bool starts_within_strides(const View& view) {
  int64_t span = view.span_bytes() / view.item_bytes();
  int64_t start = view.offset;
  return std::ranges::all_of(memory_order(view), [&](size_t dim) {
    span -= (view.sizes[dim] - 1) * view.strides[dim];
    start %= view.strides[dim];
    return start + span <= view.strides[dim];
  });
}

}  // namespace

Value Thread::compute(size_t write, const Coordinates& at) {
  if (const auto known = elements_.find({write, at}); known != elements_.end())
    return known->second;
  const size_t outer = std::exchange(visible_, writes_[write].earlier);
  const Write& own = *writes_[write].write;
  const Value value = cast(own.element(*this, at), own.view.dtype);
  visible_ = outer;
  return elements_[{write, at}] = value;
}

Value Thread::read(const View& view, const Coordinates& at) {
  const Access range = access_to(view, buffers_, Use::Read);
  for (size_t write = visible_; write-- > 0;) {
    const View& written = writes_[write].write->view;
    if (!meet(range, access_to(written, buffers_, Use::Write))) continue;
    if (!have_same_elements(written, view) || at.size() < view.sizes.size()) break;
    Coordinates own(at.end() - std::ssize(view.sizes), at.end());
    for (size_t dim = 0; dim < own.size(); ++dim) {
      if (view.sizes[dim] == 1) own[dim] = {};
    }
    return compute(write, own);
  }
  return read_at(view, offset_of(view, at));
}

Value Thread::read_at(const View& view, const Index& offset) {
  return find(view, offset, visible_);
}

/// Sets the coordinates in `view` of the element at an offset, and returns whether it has that
/// element: nothing, if it is certain not to. Otherwise they are those of some other element.
std::optional<Value> Thread::locate(const View& view, Index offset, Coordinates& at) {
  const Value yes = apply("bool", "true");
  const Value no = apply("bool", "false");
  Value inside = yes;
  const auto within = [&](const Index& index, int64_t extent) {
    const Bounded found = bound(index, extent);
    if (inside == yes || found.inside == no) {
      inside = found.inside;
    } else if (inside != no && found.inside != yes) {
      inside = apply("bool", "@0 && @1", {inside, found.inside});
    }
    return found.index;
  };
  int64_t start = view.offset;
  if (!starts_within_strides(view)) {
    offset = within(offset.plus(-std::exchange(start, 0)), view.span_bytes() / view.item_bytes());
  }
  at.assign(view.sizes.size(), {});
  for (const size_t dim : memory_order(view)) {
    const auto [digit, rest] = indexer.divide(offset, view.strides[dim]);
    at[dim] = within(digit.plus(-(start / view.strides[dim])), view.sizes[dim]);
    offset = rest;
    start %= view.strides[dim];
  }
  within(offset.plus(-start), 1);
  return inside == no ? std::nullopt : std::optional(inside);
}

/// The element as the first `earlier` writes leave it.
Value Thread::find(const View& view, const Index& offset, size_t earlier) {
  const Access range = access_to(view, buffers_, Use::Read);
  for (size_t index = earlier; index-- > 0;) {
    const Write& write = *writes_[index].write;
    if (!meet(range, access_to(write.view, buffers_, Use::Write))) continue;
    require_fusable(write.view.buffer == view.buffer && write.view.dtype == view.dtype);
    Coordinates at;
    const std::optional<Value> inside = locate(write.view, offset, at);
    if (!inside) continue;
    const Value value = compute(index, at);
    if (write.is_first || lines_[*inside].formula == "true" || covers(write.view, view))
      return value;
    return apply(view.dtype, "@0 ? @1 : @2", {*inside, value, find(view, offset, index)});
  }
  return load(view, offset);
}

// Neighbours ask for the same pack, which is then loaded once.
Value Thread::load(const View& view, const Index& offset) {
  loads_.push_back({view, offset});
  const int64_t size = pack_size(view, offset);
  const int64_t place = offset.constant % size;
  const std::vector<Value> address = {pointer_to(view), value_of(offset.plus(-place))};
  if (size == 1) return apply(view.dtype, "@0[@1]", address);
  const Value pack = apply("auto", "load<" + std::to_string(size) + ">(@0 + @1)", address);
  return packs_[pack][place] = apply(view.dtype, "@0.at[" + std::to_string(place) + "]", {pack});
}

}  // namespace cudagraph_ext::detail
