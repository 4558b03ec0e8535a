#pragma once

#include <link.h>

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "extent.h"

namespace cudagraph_ext::detail {

/// A library's thread-local variables, or some of them.
struct ThreadLocalBlock {
  size_t module = 0;
  size_t bytes = 0;
  size_t offset = 0;

  bool operator==(const ThreadLocalBlock&) const = default;
  /// A thread that has not used them gets them now, with their first values.
  [[nodiscard]] Extent on_this_thread() const;
};

/// Where a library keeps the address of a function or a variable of another's.
struct Import {
  std::string_view name;  ///< With a zero behind it.
  uintptr_t slot = 0;
  int type = STT_NOTYPE;
};

/// A shared library in the process, or the program itself.
struct LoadedLibrary {
  using Segment = ElfW(Phdr);

  /// Those of this moment. Another thread may unload one that is not pinned.
  static std::vector<LoadedLibrary> all();

  [[nodiscard]] bool is_program() const { return path.empty(); }
  [[nodiscard]] std::string file() const;
  [[nodiscard]] bool is_torchs_or_nvidias() const;
  /// All code in the process changes the variables of these.
  [[nodiscard]] bool is_runtime() const;
  [[nodiscard]] bool holds(uintptr_t at) const;
  [[nodiscard]] std::vector<Extent> code() const;
  /// What becomes read-only once it is relocated.
  [[nodiscard]] Extent sealed() const;
  /// What is writable after that.
  [[nodiscard]] std::vector<Extent> variables() const;
  /// The words among those that are the loader's own.
  [[nodiscard]] Extent loaders_words() const;
  /// Keeps it loaded for good. Returns false if it has gone.
  [[nodiscard]] bool pin() const;

  // These are for one that is pinned.
  [[nodiscard]] std::vector<Import> imports() const;
  /// Those among `loaded` that it is linked with, or takes a symbol from without being so.
  [[nodiscard]] std::vector<const LoadedLibrary*> dependencies(
      const std::vector<LoadedLibrary>& loaded) const;

  std::string path;                  ///< As it was loaded.
  std::string name;                  ///< Its soname, or else its file's.
  bool registers_operators = false;  ///< Through `torch::Library`, or the stable ABI.
  uintptr_t base = 0;
  std::vector<Segment> segments;
  ThreadLocalBlock thread_locals;

 private:
  explicit LoadedLibrary(const dl_phdr_info& info);

  [[nodiscard]] Extent extent(const Segment& segment) const;
  [[nodiscard]] const Segment* find(uint32_t type) const;
  [[nodiscard]] std::vector<uintptr_t> values_of(int64_t tag) const;
  /// Zero if it has no such table.
  [[nodiscard]] uintptr_t table(int64_t tag) const;
  [[nodiscard]] std::string_view symbol_names() const;
};

}  // namespace cudagraph_ext::detail
