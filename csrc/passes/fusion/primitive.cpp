#include "primitive.h"

#include <algorithm>
#include <map>

#include "dtypes.h"
#include "views.h"

namespace cudagraph_ext::detail {
namespace {

/// Generated kernels count in 32 bits.
constexpr int64_t kMostElements = int64_t{1} << 30;

bool can_address(const View& view, std::span<const Buffer> buffers) {
  const int64_t count = element_count(view.sizes);
  return buffers[view.buffer].origin != Buffer::Origin::Host &&
         category_of(view.dtype) != Category::Unknown && count > 0 && count < kMostElements &&
         view.offset + view.span_bytes() / view.item_bytes() < kMostElements;
}

std::optional<Primitive> lift_by_name(const Invocation& call) {
  static const std::map<std::string_view, Primitive (*)(const Invocation&)> kLifts = {
      {"_fused_rms_norm", lift_rms_norm},
      {"_log_softmax", lift_softmax},
      {"_softmax", lift_softmax},
      {"arange", lift_arange},
      {"avg_pool2d", lift_average_pool},
      {"cat", lift_cat},
      {"cudnn_batch_norm", lift_batch_norm},
      {"gather", lift_gather},
      {"index", lift_index},
      {"index_select", lift_index_select},
      {"max_pool2d_with_indices", lift_max_pool},
      {"mean", lift_sum},
      {"native_batch_norm", lift_batch_norm},
      {"native_layer_norm", lift_layer_norm},
      {"sum", lift_sum},
  };
  const auto known = kLifts.find(call.name);
  return known == kLifts.end() ? lift_elementwise(call) : known->second(call);
}

}  // namespace

bool Invocation::has(size_t operand) const {
  return operand < operands.size() && operands[operand] != Operand();
}

std::vector<int64_t> Invocation::integers(size_t operand) const {
  const auto& list = get<std::vector<Operand>>(operands, operand);
  std::vector<int64_t> numbers(list.size());
  for (size_t i = 0; i < list.size(); ++i) numbers[i] = get<int64_t>(list, i);
  return numbers;
}

std::optional<Primitive> lift(const Instruction& instruction, std::span<const Buffer> buffers) {
  constexpr std::string_view kAten = "aten::";
  if (!instruction.name.starts_with(kAten)) return std::nullopt;
  Invocation call{instruction.name.substr(kAten.size()), instruction.operands, instruction.results,
                  buffers};
  if (call.name.ends_with('_')) {
    call.name.pop_back();
    call.has_destination = true;
  } else if (instruction.overload.find("out") != std::string::npos && !call.operands.empty()) {
    call.operands = call.operands.first(call.operands.size() - 1);
    call.has_destination = true;
  }
  std::optional<Primitive> primitive;
  try {
    primitive = lift_by_name(call);
  } catch (const Unfusable&) {
    return std::nullopt;
  }
  if (!primitive) return std::nullopt;
  primitive->name = call.name;
  primitive->node_count = instruction.node_count();
  for_each_view(instruction.operands, [&](const View& view) {
    if (view.effect != Effect::Overwrites && view.span_bytes() > 0)
      primitive->reads.push_back(view);
  });
  const auto readable = [&](const View& view) { return can_address(view, buffers); };
  const auto writable = [&](const Write& it) { return readable(it.view) && is_nested(it.view); };
  const bool fits = std::ranges::all_of(primitive->reads, readable) &&
                    std::ranges::all_of(primitive->writes, writable);
  return fits ? primitive : std::nullopt;
}

}  // namespace cudagraph_ext::detail
