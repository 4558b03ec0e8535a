#include <gtest/gtest.h>

#include <ATen/ScalarOps.h>
#include <ATen/ops/zeros.h>

#include "../../csrc/ir/text.h"
#include "../../csrc/trace/operands.h"

namespace cudagraph_ext::detail {
namespace {

TEST(Operands, HoldViewsScalarsAndLists) {
  const at::Tensor base = at::zeros({4, 6}, at::kBFloat16);
  const std::vector<c10::IValue> values{
      base.t(),     base.select(0, 1),          at::native::wrapped_scalar_tensor(2.5),
      at::Tensor(), std::vector<int64_t>{1, 2}, true,
      "mean",       c10::Device("cuda:1"),      std::vector{at::zeros({}, at::kBool)}};
  BufferLog log;
  Program program;
  Instruction& op = program.instructions.emplace_back();
  for (const c10::IValue& value : values)
    op.operands.push_back(to_operand(value, Effect::Reads, log));
  program.buffers = log.finish(1);
  const std::string text = to_text(program);
  EXPECT_EQ(
      text.substr(text.find("0: (")),
      "0: (%0 bfloat16[6, 4] strides [1, 6], %0 bfloat16[6] offset 6, 2.5, none, [1, 2], true, "
      "\"mean\", \"cuda:1\", [%1 bool[]]) nodes 0..0\n");
}

TEST(BufferLog, DatesBuffersByTheInstructionsAndTellsThoseAtOneAddressApart) {
  BufferLog log;
  log.allocated({0x100, 0x200});
  log.date(log.now(), 0, 1);
  log.freed(0x100);
  const BufferLog::Moment began = log.now();
  log.allocated({0x100, 0x180});
  log.allocated({0x300, 0x400});
  log.freed(0x300);
  log.freed(0x900);
  log.date(began, 1, 1);
  log.date(log.now(), 1, 2);
  EXPECT_EQ(to_text({.buffers = log.finish(3)}), R"(buffer %0 bytes 256 at 0x100 lives 0..1
buffer %1 bytes 128 at 0x100 lives 1..3 live_out
buffer %2 bytes 256 at 0x300 lives 1..2
)");
}

}  // namespace
}  // namespace cudagraph_ext::detail
