#include "thread.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "../../ir/words.h"
#include "dtypes.h"
#include "views.h"

namespace cudagraph_ext::detail {
namespace {

/// Longer kernels take long to compile, and repeat too much work.
constexpr size_t kMostLines = 2500;
/// They must fit into 4 KiB.
constexpr size_t kMostParameters = 400;

}  // namespace

Thread::Thread(std::span<const Primitive* const> group, std::span<const Buffer> buffers,
               std::vector<Parameter>& parameters, int64_t width)
    : buffers_(buffers), parameters_(parameters), width_(width) {
  for (const Primitive* primitive : group) {
    for (const Write& write : primitive->writes) writes_.push_back({&write, visible_});
    visible_ = writes_.size();
  }
}

Value Thread::apply(std::string_view type, std::string formula, std::vector<Value> operands) {
  const auto [entry, is_new] = known_.try_emplace(
      {std::string(type), std::move(formula), std::move(operands)}, lines_.size());
  if (!is_new) return entry->second;
  require_fusable(lines_.size() < kMostLines);
  const Line& line = lines_.emplace_back(entry->first);
  Traits traits{.varies = has_one_of(line.formula, {"threadIdx"})};
  for (const Value operand : line.operands) {
    traits.varies |= traits_[operand].varies;
    traits.barriers = std::max(traits.barriers, traits_[operand].barriers);
  }
  if (has_one_of(line.formula, {"share("})) traits = {false, traits.barriers + 1};
  traits_.push_back(traits);
  return entry->second;
}

Value Thread::cast(Value value, std::string_view dtype) {
  const std::string& from = lines_[value].type;
  if (from == dtype) return value;
  // Out of their range, the result depends on the instruction that a compiler happens to choose.
  require_fusable(category_of(from) != Category::Floating || !is_one_of(dtype, {"int8", "int16"}));
  return apply(dtype, "cast<" + std::string(dtype) + ">(@0)", {value});
}

Value Thread::parameter(std::string type, uint64_t bits, uint32_t buffer) {
  const Parameter wanted{std::move(type), bits, buffer};
  const auto index = std::ranges::find(parameters_, wanted) - parameters_.begin();
  if (index == std::ssize(parameters_)) parameters_.push_back(wanted);
  require_fusable(parameters_.size() <= kMostParameters);
  return apply(wanted.type, "p" + std::to_string(index));
}

Value Thread::number(const Operand& operand, std::string_view dtype) {
  const auto convert = [&]<class Number>(const Number& number) -> Value {
    if constexpr (!std::is_arithmetic_v<Number>) {
      throw Unfusable();
    } else if (widened(dtype) == "float32") {
      return parameter("float32", std::bit_cast<uint32_t>(static_cast<float>(number)));
    } else if constexpr (std::is_floating_point_v<Number>) {
      return parameter("float64", std::bit_cast<uint64_t>(number));
    } else {
      return parameter("int64", static_cast<uint64_t>(number));
    }
  };
  return cast(std::visit(convert, operand.value), dtype);
}

Value Thread::pointer_to(const View& view) {
  return parameter(view.dtype + "*", buffers_[view.buffer].address, view.buffer);
}

// Granlund and Montgomery's division by a multiplication, for numbers under 2^31.
Value Thread::quotient(uint32_t variable, int64_t divisor) {
  if (!variables_.contains(variable)) {
    const Indexer::Variable own = indexer[variable];
    const Value sum = value_of(own.definition.value());
    variables_[variable] =
        own.clamped ? apply("uint32", "min(@0, @1)", {sum, count(own.extent - 1)}) : sum;
  }
  if (divisor == 1) return variables_[variable];
  const uint64_t shift = std::bit_width(static_cast<uint64_t>(divisor - 1));
  const uint64_t magic = (((uint64_t{1} << shift) - divisor) << 32) / divisor + 1;
  return apply("uint32", "quotient(@0, @1)",
               {variables_[variable], parameter("uint64", shift << 32 | magic)});
}

Value Thread::value_of(const Index& index) {
  std::optional<Value> sum;
  const auto add = [&](Value term) { sum = sum ? apply("uint32", "@0 + @1", {*sum, term}) : term; };
  for (const auto& [digit, factor] : index.terms) {
    Value term = quotient(digit.variable, digit.divisor);
    if (const int64_t next = digit.divisor * digit.extent; next < indexer[digit.variable].extent) {
      term = apply("uint32", "@0 - @1 * @2",
                   {term, quotient(digit.variable, next), count(digit.extent)});
    }
    add(factor == 1 ? term : apply("uint32", "@0 * @1", {term, count(factor)}));
  }
  if (index.constant != 0) add(count(index.constant));
  return sum ? *sum : apply("uint32", "0");
}

Index Thread::index_from(Value value, int64_t extent) {
  for (const auto& [variable, own] : variables_) {
    if (own == value && indexer[variable].extent == extent) return indexer.whole(variable);
  }
  const uint32_t variable = indexer.add_variable(extent);
  variables_[variable] = value;
  return indexer.whole(variable);
}

Thread::Bounded Thread::bound(const Index& index, int64_t extent) {
  const auto [inside, never, test] = indexer.clamp(index, extent);
  if (!test) return {inside, apply("bool", never ? "false" : "true")};
  return {inside, apply("bool", "@0 < @1", {value_of(test->first), count(test->second)})};
}

void Thread::unflatten(Index flat, std::span<const int64_t> sizes, Coordinates& coordinates) {
  const size_t first = coordinates.size();
  coordinates.resize(first + sizes.size());
  for (size_t dim = sizes.size(); dim-- > 1;) {
    std::tie(flat, coordinates[first + dim]) = indexer.divide(flat, sizes[dim]);
  }
  if (!sizes.empty() && sizes[0] > 1) coordinates[first] = flat;
}

Index Thread::offset_of(const View& view, const Coordinates& at) const {
  require_fusable(view.sizes.size() <= at.size());
  Index offset{.constant = view.offset};
  for (size_t dim = view.sizes.size(), from = at.size(); dim-- > 0;) {
    const Index& coordinate = at[--from];
    if (view.sizes[dim] > 1) offset = indexer.add(std::move(offset), coordinate, view.strides[dim]);
  }
  return offset;
}

int64_t Thread::pack_size(const View& view, const Index& offset) const {
  constexpr int64_t kWidestAccess = 16;
  const Buffer& buffer = buffers_[view.buffer];
  const auto aligned = static_cast<int64_t>(std::gcd(buffer.address | buffer.bytes, kWidestAccess));
  return offset.common_factor(std::clamp<int64_t>(aligned / view.item_bytes(), 1, width_));
}

Index Thread::enter_row(int64_t length) {
  const int64_t threads = length / width_;
  const Value thread = apply("uint32", "min(threadIdx.x, @0 - 1)", {count(threads)});
  return row_.emplace(indexer.add({}, index_from(thread, threads), width_), length).first;
}

Value Thread::reduce(std::string_view type, const std::string& function, const Coordinates& row,
                     const std::function<Value(const Index&)>& element, std::vector<Value> more) {
  require_fusable(row_.has_value());
  for (const Index& coordinate : row) require_fusable(!traits_[value_of(coordinate)].varies);
  std::vector<Value> operands = {count(row_->second)};
  const auto name = [&](Value value) {
    operands.push_back(value);
    return ", @" + std::to_string(operands.size() - 1);
  };
  std::string formula = function + "(share(@0";
  for (int64_t i = 0; i < width_; ++i) {
    formula += name(cast(element(row_->first.plus(i)), "float32"));
  }
  formula += "), @0";
  for (const Value value : more) formula += name(value);
  return apply(type, formula + ")", std::move(operands));
}

Section Thread::finish() && {
  for (const auto& [pack, elements] : packs_) {
    if (elements.size() > 1) continue;
    const auto [place, value] = *elements.begin();
    lines_[value].formula = "@0[@1 + " + std::to_string(place) + "]";
    lines_[value].operands = lines_[pack].operands;
  }
  Section section{.lines = std::move(lines_)};
  section.order.resize(section.lines.size());
  std::iota(section.order.begin(), section.order.end(), 0);
  std::ranges::stable_sort(section.order, {}, [&](Value it) { return traits_[it].barriers; });
  return section;
}

}  // namespace cudagraph_ext::detail
