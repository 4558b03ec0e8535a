// Normalizations, and reductions over rows. `codegen/device_code.h` adds in torch's orders.

#include <algorithm>
#include <bit>
#include <limits>

#include "dtypes.h"
#include "thread.h"
#include "views.h"

namespace cudagraph_ext::detail {
namespace {

/// From here on torch spreads a sum over several warps.
constexpr int64_t kLongestRow = 8191;
constexpr int64_t kLongestSoftmax = 1024;
/// Torch's layer norm gives a row this many threads, which take four elements at a time.
constexpr uint32_t kNormThreads = 128;
constexpr int64_t kNormPack = 4;
constexpr int64_t kWarp = 32;

std::optional<View> tensor_if_given(const Invocation& call, size_t operand) {
  return call.has(operand) ? std::optional(call.tensor(operand)) : std::nullopt;
}

Value read_wide(Thread& thread, const View& view, const Coordinates& at) {
  return thread.cast(thread.read(view, at), "float32");
}

/// The rows that are a tensor's last dimensions.
struct LastDimensions {
  LastDimensions(View tensor, size_t count) : view(std::move(tensor)) {
    require_fusable(widened(view.dtype) == "float32" && count > 0 && count <= view.sizes.size());
    outer = std::ssize(view.sizes) - static_cast<ptrdiff_t>(count);
    rows = {element_count(std::span(view.sizes).first(outer)),
            element_count(std::span(view.sizes).subspan(outer))};
    require_fusable(rows.length > 1 && rows.length <= kLongestRow);
  }

  /// Reduces the row that `at` lies in, after passing each element through `change`.
  Value reduce(Thread& thread, std::string_view type, const std::string& function,
               const Coordinates& at, const std::function<Value(Value)>& change = {}) const {
    const Coordinates row(at.begin(), at.begin() + outer);
    return thread.reduce(type, function, row, [&](const Index& column) {
      Coordinates from = row;
      thread.unflatten(column, std::span(view.sizes).subspan(outer), from);
      const Value value = read_wide(thread, view, from);
      return change ? change(value) : value;
    });
  }

  View view;
  ptrdiff_t outer = 0;
  Rows rows;
};

/// For the one kernel of torch's whose order is known. It copies what is not contiguous.
LastDimensions normalized_rows(const Invocation& call) {
  LastDimensions input(call.tensor(0), call.integers(1).size());
  input.rows.least_threads = kNormThreads;
  require_fusable(input.rows.length % kNormPack == 0);
  for (const Operand& operand : call.operands) {
    const auto* view = std::get_if<View>(&operand.value);
    if (view == nullptr) continue;
    const uintptr_t address = access_to(*view, call.buffers, Use::Read).begin;
    require_fusable(view->dtype == input.view.dtype &&
                    (!is_contiguous(*view) || address % (kNormPack * view->item_bytes()) == 0));
  }
  return input;
}

/// How many threads torch's `setReduceConfig` gives a row, where each takes `pack` at a time.
int64_t threads_for_sum(const Rows& rows, int64_t pack) {
  static constexpr int64_t kBlock = 512;
  const auto power = [](int64_t count) {
    return std::min(static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(count))), kBlock);
  };
  const int64_t wanted = power(rows.length / pack);
  const int64_t height = std::min(power(rows.count), kBlock / std::min(wanted, kWarp));
  const int64_t width = std::min(wanted, kBlock / height);
  const int64_t each = (rows.length + width - 1) / width;
  require_fusable(each < (height == 1 ? 256 : std::min<int64_t>(16 * height, 256)));
  return width;
}

}  // namespace

// Inference only. For other layouts than these two, torch multiplies in another order.
Primitive lift_batch_norm(const Invocation& call) {
  const View& input = call.tensor(0);
  require_fusable(!call.flag(5) && widened(input.dtype) == "float32" && input.sizes.size() > 1);
  View last = input;
  std::rotate(last.sizes.begin() + 1, last.sizes.begin() + 2, last.sizes.end());
  std::rotate(last.strides.begin() + 1, last.strides.begin() + 2, last.strides.end());
  const bool is_last = input.sizes.size() == 4 && is_contiguous(last);
  require_fusable(is_contiguous(input) || is_last);
  // With the channels last cuDNN has another formula, so the layout must leave no doubt.
  const bool by_cudnn = call.name == "cudnn_batch_norm";
  const bool is_first = input.strides == contiguous_strides(input.sizes);
  require_fusable(!by_cudnn || is_first || is_last != is_contiguous(input));
  const char* formula = by_cudnn && is_last && !is_first
                            ? "madd($0, mul(@2, @3), madd(-mul(@1, @2), @3, @4))"
                            : "madd(mul(@2, sub($0, @1)), @3, @4)";
  for (size_t i = 1; i <= 4; ++i) require_fusable(!call.has(i) || is_contiguous(call.tensor(i)));

  const auto mean = [means = call.tensor(3)](Thread& thread, const Coordinates& channel) {
    return read_wide(thread, means, channel);
  };
  const auto scale = [variances = call.tensor(4), epsilon = call.operands[7]](
                         Thread& thread, const Coordinates& channel) {
    return thread.apply("float32", "rsqrt(add(@0, @1))",
                        {read_wide(thread, variances, channel), thread.number(epsilon, "float32")});
  };
  const auto element = [=, weight = tensor_if_given(call, 1), bias = tensor_if_given(call, 2)](
                           Thread& thread, const Coordinates& at) {
    const auto of_channel = [&](const std::optional<View>& view, double otherwise) {
      return view ? read_wide(thread, *view, {at[1]}) : thread.number({otherwise}, "float32");
    };
    return thread.apply("float32", formula,
                        {thread.read(input, at), mean(thread, {at[1]}), of_channel(weight, 1),
                         scale(thread, {at[1]}), of_channel(bias, 0)});
  };
  if (by_cudnn) return {{{call.result(), element}}};
  return {{{call.result(0), element}, {call.result(1), mean}, {call.result(2), scale}}};
}

Primitive lift_layer_norm(const Invocation& call) {
  const LastDimensions input = normalized_rows(call);
  // With a bias alone, torch's kernel fuses the sum for some elements and not for others.
  require_fusable(call.has(2) || !call.has(3));
  const auto mean = [=](Thread& thread, const Coordinates& at) {
    return thread.apply("float32", "@0.mean", {input.reduce(thread, "auto", "row_moments", at)});
  };
  const auto scale = [=, epsilon = call.operands[4]](Thread& thread, const Coordinates& at) {
    return thread.apply(
        "float32", "rsqrt(add(@0.variance, @1))",
        {input.reduce(thread, "auto", "row_moments", at), thread.number(epsilon, "float32")});
  };
  const auto element = [=, weight = tensor_if_given(call, 2), bias = tensor_if_given(call, 3)](
                           Thread& thread, const Coordinates& at) {
    const Value plain =
        thread.apply("float32", "mul(@2, sub($0, @1))",
                     {thread.read(input.view, at), mean(thread, at), scale(thread, at)});
    if (!weight) return plain;
    if (!bias) return thread.apply("float32", "mul(@0, $1)", {plain, thread.read(*weight, at)});
    return thread.apply("float32", "madd(@0, $1, $2)",
                        {plain, thread.read(*weight, at), thread.read(*bias, at)});
  };
  return {{{call.result(0), element}, {call.result(1), mean}, {call.result(2), scale}}, input.rows};
}

Primitive lift_rms_norm(const Invocation& call) {
  const LastDimensions input = normalized_rows(call);
  constexpr double kDefaultEpsilon = std::numeric_limits<float>::epsilon();
  const auto scale = [=, epsilon = call.has(3) ? call.operands[3] : Operand{kDefaultEpsilon}](
                         Thread& thread, const Coordinates& at) {
    return thread.apply("float32", "rsqrt(add(@0, @1))",
                        {input.reduce(thread, "float32", "row_mean_square", at),
                         thread.number(epsilon, "float32")});
  };
  const auto element = [=, weight = tensor_if_given(call, 2)](Thread& thread,
                                                              const Coordinates& at) {
    const Value plain =
        thread.apply("float32", "mul(@1, $0)", {thread.read(input.view, at), scale(thread, at)});
    return weight ? thread.apply("float32", "mul(@0, $1)", {plain, thread.read(*weight, at)})
                  : plain;
  };
  require_fusable(call.result(1).sizes.size() == input.view.sizes.size());
  return {{{call.result(0), element}, {call.result(1), scale}}, input.rows};
}

Primitive lift_softmax(const Invocation& call) {
  const LastDimensions input(call.tensor(0), 1);
  require_fusable(wrap_dimension(call.integer(1), input.view.sizes.size()) + 1 ==
                      input.view.sizes.size() &&
                  input.rows.length <= kLongestSoftmax);
  const auto element = [=, is_log = call.name == "_log_softmax"](Thread& thread,
                                                                 const Coordinates& at) {
    const Value most = input.reduce(thread, "float32", "row_max", at);
    const auto power = [&](Value value) {
      return thread.apply("float32", "exp(sub(@0, @1))", {value, most});
    };
    const Value sum = input.reduce(thread, "float32", "row_sum_by_lanes", at, power);
    const Value own = read_wide(thread, input.view, at);
    return is_log ? thread.apply("float32", "sub(sub(@0, @1), log(@2))", {own, most, sum})
                  : thread.apply("float32", "@0 / @1", {power(own), sum});
  };
  return {{{call.result(), element}}, input.rows};
}

// Only over elements that lie side by side. Torch's order then depends on the shape and on each
// row's alignment, which are those of the tensor that eager had, even where it is fused away.
Primitive lift_sum(const Invocation& call) {
  const View& input = call.tensor(0);
  const View& result = call.result();
  require_fusable(widened(input.dtype) == "float32" &&
                  (result.dtype == input.dtype || result.dtype == "float32"));
  const bool has_dims = call.operands.size() == 4;
  const auto dims = has_dims && call.has(1) ? call.integers(1) : std::vector<int64_t>();
  std::vector<bool> reduced(input.sizes.size(), dims.empty());
  for (const int64_t dim : dims) reduced.at(wrap_dimension(dim, reduced.size())) = true;
  View row = input;
  View starts{input.buffer, input.offset, {}, {}, input.dtype};
  for (size_t dim = 0; dim < reduced.size(); ++dim) {
    if (!reduced[dim]) row.sizes[dim] = 1;
    if (reduced[dim] && !(has_dims && call.flag(2))) continue;
    starts.sizes.push_back(reduced[dim] ? 1 : input.sizes[dim]);
    starts.strides.push_back(input.strides[dim]);
    require_fusable(starts.sizes.back() == 1 || input.strides[dim] > 1);
  }
  const Rows rows{element_count(starts.sizes), element_count(row.sizes)};
  require_fusable(starts.sizes == result.sizes && rows.count > 0 && rows.length > 1 &&
                  rows.length <= kLongestRow && is_dense(row));
  const int64_t pack = rows.length < 128 ? 1 : 16 / input.item_bytes();
  const std::string function =
      "row_sum<" + std::to_string(threads_for_sum(rows, pack)) + ", " + std::to_string(pack) + ">";
  const auto skew =
      static_cast<int64_t>(call.buffers[input.buffer].address % 16) / input.item_bytes();
  const auto element = [=, is_mean = call.name == "mean"](Thread& thread, const Coordinates& at) {
    const Index start = thread.offset_of(starts, at);
    const Value sum =
        thread.reduce("float32", function, {start},
                      [&](const Index& column) {
                        return thread.read_at(input, thread.indexer.add(start, column));
                      },
                      {thread.value_of(thread.indexer.divide(start.plus(skew), pack).second)});
    const float share =
        static_cast<float>(rows.count) / static_cast<float>(rows.count * rows.length);
    return is_mean
               ? thread.apply("float32", "mul(@0, @1)", {sum, thread.number({share}, "float32")})
               : sum;
  };
  return {{{result, element}}, rows};
}

}  // namespace cudagraph_ext::detail
