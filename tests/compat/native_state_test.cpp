#include <ATen/core/dispatch/Dispatcher.h>
#include <gtest/gtest.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <clocale>

#include "../../csrc/compat/dispatch_table.h"
#include "../../csrc/compat/extensions.h"
#include "../../csrc/trace/watched_memory.h"

extern "C" const void* last_variable();  // In `large_library`.

namespace cudagraph_ext::detail {
namespace {

bool has(const std::vector<Extent>& extents, const void* at) {
  return std::ranges::any_of(extents,
                             [&](Extent it) { return address(at) - it.begin < it.bytes(); });
}

at::Tensor unchanged(const at::Tensor& tensor) { return tensor; }

WatchedMemory watch_kernels(const char* name) {
  WatchedMemory watched;
  watched.add(kernel_entries({name, ""}));
  return watched;
}

TEST(ExtensionVariables, AreThoseOfTheLibraryWithTheCode) {
  const void* variable = std::localeconv();
  EXPECT_TRUE(has(extension_variables({reinterpret_cast<void*>(&std::localeconv)}), variable));
  EXPECT_FALSE(has(extension_variables({}), variable));
}

TEST(ExtensionVariables, AreAllThoseOfALargeLibrary) {
  EXPECT_TRUE(has(extension_variables({reinterpret_cast<void*>(&last_variable)}), last_variable()));
}

TEST(ExtensionVariables, AreNeitherTorchsNorTheProgramsOwn) {
  const void* torchs = reinterpret_cast<void*>(&c10::Dispatcher::realSingleton);
  EXPECT_TRUE(extension_variables({torchs, reinterpret_cast<void*>(&has)}).empty());
}

TEST(KernelEntries, ChangeWithAKernelForTheGpuAndNoOther) {
  const WatchedMemory watched = watch_kernels("aten::angle");
  for (const auto key : {c10::DispatchKey::XLA, c10::DispatchKey::CUDA}) {
    torch::Library library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    library.impl("angle", unchanged);
    EXPECT_EQ(watched.holds(), key != c10::DispatchKey::CUDA);
  }
}

TEST(KernelEntries, ChangeWhenTheOperatorIsDefinedAnew) {
  std::optional<torch::Library> library;
  const auto define = [&] {
    library.emplace(torch::Library::FRAGMENT, "entries", std::nullopt, __FILE__, __LINE__);
    library->def("same", unchanged);
  };
  define();
  const WatchedMemory watched = watch_kernels("entries::same");
  EXPECT_TRUE(watched.holds());
  define();
  EXPECT_FALSE(watched.holds());
}

TEST(WatchedMemory, LeavesOutOnlyTheWordsThatHaveChanged) {
  std::array<int32_t, 3> words{};
  WatchedMemory before;
  before.add(std::array{Extent{address(words.begin()), address(words.end())}});
  words[1] = 1;
  WatchedMemory watched;
  watched.add_unchanged(before);
  for (size_t i = 0; i < words.size(); ++i) {
    words[i] += 1 << 20;
    EXPECT_EQ(watched.holds(), i == 1);
    words[i] -= 1 << 20;
  }
}

}  // namespace
}  // namespace cudagraph_ext::detail
