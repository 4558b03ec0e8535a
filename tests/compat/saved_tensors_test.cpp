#include "../../csrc/compat/saved_tensors.h"

#include <ATen/ops/zeros.h>
#include <gtest/gtest.h>

namespace cudagraph_ext::detail {
namespace {

TEST(SavedTensors, TellsApartViewsThatSpanTheSameAddresses) {
  const at::Tensor square = at::zeros({8, 8});
  const at::Tensor rows = square.slice(0, 0, 8, 7);
  const at::Tensor columns = square.slice(1, 0, 8, 7);
  SavedTensors saved;
  for (const at::Tensor& view : {rows, columns, rows}) saved.save(view);
  EXPECT_EQ(saved.size(), 2);
  EXPECT_FALSE(saved.holds_all_of(square.storage()));
  columns.add_(1);
  saved.restore();
  EXPECT_EQ(square.count_nonzero().item<int64_t>(), 0);
}

TEST(SavedTensors, SavesAWholeStorageOnceInAnyOrderOfElements) {
  const at::Tensor square = at::zeros({8, 8});
  SavedTensors saved;
  for (const at::Tensor& view : {square.t(), square.flatten()}) saved.save(view);
  EXPECT_EQ(saved.size(), 1);
  EXPECT_TRUE(saved.holds_all_of(square.storage()));
}

}  // namespace
}  // namespace cudagraph_ext::detail
