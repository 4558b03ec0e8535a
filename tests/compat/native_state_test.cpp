#include <ATen/core/dispatch/Dispatcher.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <clocale>
#include <cstdlib>
#include <string>
#include <thread>

#include "../../csrc/compat/dispatch_table.h"
#include "../../csrc/compat/extension_settings.h"
#include "../../csrc/compat/extensions.h"
#include "../../csrc/compat/heap_state.h"
#include "../../csrc/compat/library_file.h"
#include "../../csrc/compat/watched_memory.h"

// In `large_library`.
extern "C" const void* last_variable();
extern "C" int* thread_local_variables();
extern "C" const void* variable_of_dependency();  // In `thin_library`.

namespace cudagraph_ext::detail {
namespace {

bool has(const ExtensionVariables& variables, const void* at) {
  return std::ranges::any_of(variables.shared, [&](Extent it) { return it.has(address(at)); });
}

/// Without any code, those of an operator.
ExtensionVariables extension_variables(const void* code) {
  return Extensions().add({{code}, {}, code == nullptr}, LoadedLibrary::all());
}

at::Tensor unchanged(const at::Tensor& tensor) { return tensor; }

WatchedMemory watch_kernels(const char* name) {
  WatchedMemory watched;
  watched.add(kernel_entries({name, ""}));
  return watched;
}

TEST(ExtensionVariables, AreThoseOfTheLibraryWithTheCode) {
  const void* variable = std::localeconv();
  EXPECT_TRUE(has(extension_variables(reinterpret_cast<void*>(&std::localeconv)), variable));
  EXPECT_FALSE(has(extension_variables(nullptr), variable));
}

TEST(ExtensionVariables, AreAllThoseOfALargeLibrary) {
  EXPECT_TRUE(has(extension_variables(reinterpret_cast<void*>(&last_variable)), last_variable()));
}

TEST(ExtensionVariables, AreAlsoThoseOfItsDependenciesButForTheRuntime) {
  const auto variables = extension_variables(reinterpret_cast<void*>(&variable_of_dependency));
  EXPECT_TRUE(has(variables, variable_of_dependency()));
  EXPECT_FALSE(has(extension_variables(nullptr), std::localeconv()));
}

TEST(ExtensionVariables, AreNotTorchs) {
  const void* code = reinterpret_cast<void*>(&c10::Dispatcher::realSingleton);
  EXPECT_FALSE(has(extension_variables(code), &c10::Dispatcher::realSingleton()));
}

TEST(ExtensionVariables, AreThoseOfAProgramThatRegistersOperators) {
  static int variable = 0;
  EXPECT_TRUE(has(extension_variables(nullptr), &variable));
}

TEST(ExtensionSettings, ChangeWithAnyVariableOfTheEnvironment) {
  const auto is_noticed = [](auto change) {
    const ExtensionSettings settings(ExtensionVariables{});
    change();
    return !settings.hold();
  };
  EXPECT_TRUE(is_noticed([] { setenv("GAIN", "2", 1); }));
  EXPECT_FALSE(is_noticed([] { setenv("GAIN", "2", 1); }));
  EXPECT_TRUE(is_noticed([] { setenv("GAIN", "3", 1); }));
  std::string entry = "GAIN=4";
  EXPECT_TRUE(is_noticed([&] { putenv(entry.data()); }));
  EXPECT_TRUE(is_noticed([&] { entry.back() = '5'; }));
  EXPECT_TRUE(is_noticed([] { unsetenv("GAIN"); }));
}

TEST(ExtensionSettings, AreThoseOfTheThreadThatAsks) {
  const auto variables = extension_variables(reinterpret_cast<void*>(&last_variable));
  ExtensionSettings settings;
  std::thread([&] {
    thread_local_variables()[0] = 2;
    settings = ExtensionSettings(variables);
    thread_local_variables()[1] = 7;
    EXPECT_FALSE(settings.are_unchanged());
  }).join();
  std::thread([&] {
    EXPECT_FALSE(settings.hold_on_this_thread());
    thread_local_variables()[0] = 2;
    EXPECT_TRUE(settings.hold_on_this_thread());
  }).join();
}

TEST(HostMemory, TellsTheHeapFromALibraryAndFromWhatCannotBeRead) {
  const auto block = std::make_unique<int>();
  void* reserved = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const HostMemory memory;
  EXPECT_TRUE(memory.is_heap(address(block.get())));
  EXPECT_FALSE(memory.is_heap(address(last_variable())));
  EXPECT_FALSE(memory.is_heap(address(reserved)));
  munmap(reserved, 1);
}

TEST(HostMemory, TakesARoundLowNumberForAnAddressOnlyIfABlockStartsThere) {
  constexpr uintptr_t kRound = 3UL << 30;
  constexpr size_t kBytes = 1 << 16;
  void* wanted = pointer(kRound - kBytes);
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
  ASSERT_EQ(mmap(wanted, 2 * kBytes, PROT_READ | PROT_WRITE, kFlags, -1, 0), wanted);
  const HostMemory memory;
  EXPECT_TRUE(memory.is_heap(kRound + 8));
  EXPECT_FALSE(memory.is_heap(kRound + 4));
  EXPECT_FALSE(memory.is_heap(kRound));
  auto* block = static_cast<uintptr_t*>(pointer(kRound));
  block[-1] = block[3] = 32 | 1;
  EXPECT_TRUE(memory.is_heap(kRound));
  munmap(wanted, 2 * kBytes);
}

TEST(LibraryFile, HasAVariableUntilItIsChanged) {
  static volatile uintptr_t size = 32 << 20;
  const auto at = reinterpret_cast<uintptr_t>(&size);
  const LoadedLibrary program = LoadedLibrary::all().front();
  EXPECT_TRUE(is_as_in_file(program, at));
  size = 64 << 20;
  EXPECT_FALSE(is_as_in_file(program, at));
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

TEST(WatchedMemory, CoversItsExtentsAndNothingBetweenThem) {
  std::array<int32_t, 4> words{1, 2, 3, 4};
  const auto word = [&](size_t i) { return Extent{address(&words[i]), address(&words[i] + 1)}; };
  WatchedMemory watched;
  watched.add(std::array{word(0), word(2), word(3)});
  for (size_t i = 0; i < words.size(); ++i) {
    words[i] += 1 << 20;
    EXPECT_EQ(watched.holds(), i == 1);
    words[i] -= 1 << 20;
  }
}

}  // namespace
}  // namespace cudagraph_ext::detail
