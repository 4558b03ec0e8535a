#include "extensions.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <string_view>

#include "../ir/words.h"

/// The ELF ABI's way to a thread's variable, by its module and its offset. No header declares it.
extern "C" void* thread_local_address(const size_t* index) __asm__("__tls_get_addr");

namespace cudagraph_ext::detail {
namespace {

bool is_torchs_or_nvidias(std::string_view file) {
  return starts_with_one_of(
      file, {"libtorch.", "libtorch_", "libc10", "libcudagraph_ext.", "libcuda.", "libcudart",
             "libcublas", "libcudnn", "libcufft", "libcurand", "libcusolver", "libcusparse",
             "libnccl", "libnvrtc", "libnvJitLink", "libnvjpeg"});
}

/// All code in the process changes the variables of these.
bool is_runtime(std::string_view file) {
  return starts_with_one_of(
      file, {"ld-linux", "libc.", "libm.", "libdl.", "librt.", "libpthread.", "libgcc_s",
             "libstdc++", "libc++", "libgomp", "libiomp", "libomp", "libpython"});
}

/// Valid while `dl_iterate_phdr` shows it.
class LoadedLibrary {
 public:
  explicit LoadedLibrary(const dl_phdr_info& info)
      : path_(info.dlpi_name),
        base_(info.dlpi_addr),
        segments_(info.dlpi_phdr, info.dlpi_phnum),
        module_(info.dlpi_tls_modid) {}

  [[nodiscard]] std::string_view path() const { return path_; }

  [[nodiscard]] bool holds(const void* code) const {
    return std::ranges::any_of(segments_, [&](const Segment& it) {
      return it.p_type == PT_LOAD && address(code) - extent(it).begin < it.p_memsz;
    });
  }

  /// Through `torch::Library`, or the stable ABI.
  [[nodiscard]] bool registers_operators() const {
    return has_one_of(symbol_names(), {"_ZN5torch7Library", "aoti_torch_library_init"});
  }

  /// The files that it is linked with.
  [[nodiscard]] std::vector<std::string> dependencies() const {
    std::vector<std::string> files;
    for (const uintptr_t offset : values_of(DT_NEEDED)) files.emplace_back(&symbol_names()[offset]);
    return files;
  }

  /// As others' dependencies name it. The program has no name.
  [[nodiscard]] std::string name() const {
    const std::vector<uintptr_t> own = values_of(DT_SONAME);
    return own.empty() ? std::string(path_.substr(path_.rfind('/') + 1)) : &symbol_names()[own[0]];
  }

  /// What is writable, less what becomes read-only once it is relocated.
  [[nodiscard]] ExtensionVariables variables() const {
    const Segment* sealed = find(PT_GNU_RELRO);
    ExtensionVariables found;
    for (const Segment& segment : segments_) {
      if (segment.p_type == PT_TLS && module_ != 0)
        found.thread_locals.push_back({module_, segment.p_memsz});
      if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) == 0) continue;
      Extent part = extent(segment);
      if (sealed != nullptr && sealed->p_vaddr == segment.p_vaddr) part.begin = extent(*sealed).end;
      if (part.begin < part.end) found.shared.push_back(part);
    }
    return found;
  }

 private:
  using Segment = ElfW(Phdr);

  [[nodiscard]] Extent extent(const Segment& segment) const {
    return {base_ + segment.p_vaddr, base_ + segment.p_vaddr + segment.p_memsz};
  }

  [[nodiscard]] const Segment* find(uint32_t type) const {
    const auto found = std::ranges::find(segments_, type, &Segment::p_type);
    return found == segments_.end() ? nullptr : &*found;
  }

  [[nodiscard]] std::vector<uintptr_t> values_of(int64_t kind) const {
    std::vector<uintptr_t> values;
    const Segment* dynamic = find(PT_DYNAMIC);
    if (dynamic == nullptr) return values;
    for (const auto* tag = static_cast<const ElfW(Dyn)*>(pointer(extent(*dynamic).begin));
         tag->d_tag != DT_NULL; ++tag) {
      if (tag->d_tag == kind) values.push_back(tag->d_un.d_val);
    }
    return values;
  }

  [[nodiscard]] std::string_view symbol_names() const {
    const std::vector<uintptr_t> table = values_of(DT_STRTAB);
    if (table.empty()) return {};
    // The loader relocates that address only where it can write it.
    const uintptr_t names = table[0] < base_ ? base_ + table[0] : table[0];
    return {static_cast<const char*>(pointer(names)), values_of(DT_STRSZ).at(0)};
  }

  std::string_view path_;
  uintptr_t base_;
  std::span<const Segment> segments_;
  size_t module_;
};

struct Library {
  std::string path;
  std::string name;
  std::vector<std::string> dependencies;
  ExtensionVariables variables;
  bool is_wanted = false;
};

std::vector<Library> other_libraries(const void* code) {
  std::vector<Library> found;
  auto visit = [&](const LoadedLibrary& it) {
    if (is_torchs_or_nvidias(it.name())) return;
    const bool is_wanted =
        code == nullptr ? it.registers_operators() : !it.path().empty() && it.holds(code);
    found.push_back(
        {std::string(it.path()), it.name(), it.dependencies(), it.variables(), is_wanted});
  };
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* data) {
        (*static_cast<decltype(visit)*>(data))(LoadedLibrary(*info));
        return 0;
      },
      &visit);
  return found;
}

void add_with_dependencies(const Library& library, const std::vector<Library>& all,
                           ExtensionVariables& to) {
  if (dlopen(library.path.c_str(), RTLD_LAZY | RTLD_NOLOAD) == nullptr) return;
  if (!to.add(library.variables)) return;
  for (const std::string& name : library.dependencies) {
    const auto found = std::ranges::find(all, name, &Library::name);
    if (found != all.end() && !is_runtime(name)) add_with_dependencies(*found, all, to);
  }
}

}  // namespace

Extent ThreadLocalBlock::on_this_thread() const {
  const std::array<size_t, 2> index{module, 0};
  const uintptr_t begin = address(thread_local_address(index.data()));
  return {begin, begin + bytes};
}

bool ExtensionVariables::add(const ExtensionVariables& more) {
  const size_t count = shared.size();
  for (const Extent extent : more.shared) {
    if (std::ranges::count(shared, extent.begin, &Extent::begin) == 0) shared.push_back(extent);
  }
  for (const ThreadLocalBlock& block : more.thread_locals) {
    if (std::ranges::count(thread_locals, block.module, &ThreadLocalBlock::module) == 0) {
      thread_locals.push_back(block);
    }
  }
  return shared.size() > count;
}

ExtensionVariables extension_variables(const void* code) {
  const std::vector<Library> all = other_libraries(code);
  ExtensionVariables variables;
  for (const Library& library : all) {
    if (library.is_wanted) add_with_dependencies(library, all, variables);
  }
  return variables;
}

}  // namespace cudagraph_ext::detail
