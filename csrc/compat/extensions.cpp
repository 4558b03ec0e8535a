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

/// Valid while `dl_iterate_phdr` shows it.
class LoadedLibrary {
 public:
  explicit LoadedLibrary(const dl_phdr_info& info)
      : path_(info.dlpi_name),
        base_(info.dlpi_addr),
        segments_(info.dlpi_phdr, info.dlpi_phnum),
        module_(info.dlpi_tls_modid) {}

  [[nodiscard]] std::string_view path() const { return path_; }
  [[nodiscard]] bool is_program() const { return path_.empty(); }

  [[nodiscard]] bool may_be_extension() const {
    const std::string_view file = path_.substr(path_.rfind('/') + 1);
    return !starts_with_one_of(
        file, {"libtorch.", "libtorch_", "libc10", "libcudagraph_ext.", "libcuda.", "libcudart",
               "libcublas", "libcudnn", "libcufft", "libcurand", "libcusolver", "libcusparse"});
  }

  [[nodiscard]] bool holds(const void* code) const {
    return std::ranges::any_of(segments_, [&](const Segment& it) {
      return it.p_type == PT_LOAD && address(code) - extent(it).begin < it.p_memsz;
    });
  }

  /// Through `torch::Library`, or the stable ABI.
  [[nodiscard]] bool registers_operators() const {
    return has_one_of(symbol_names(), {"_ZN5torch7Library", "aoti_torch_library_init"});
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

  [[nodiscard]] std::string_view symbol_names() const {
    const Segment* dynamic = find(PT_DYNAMIC);
    if (dynamic == nullptr) return {};
    uintptr_t names = 0;
    size_t bytes = 0;
    for (const auto* tag = static_cast<const ElfW(Dyn)*>(pointer(extent(*dynamic).begin));
         tag->d_tag != DT_NULL; ++tag) {
      if (tag->d_tag == DT_STRTAB) names = tag->d_un.d_ptr;
      if (tag->d_tag == DT_STRSZ) bytes = tag->d_un.d_val;
    }
    // The loader relocates that address only where it can write it.
    return {static_cast<const char*>(pointer(names < base_ ? base_ + names : names)), bytes};
  }

  std::string_view path_;
  uintptr_t base_;
  std::span<const Segment> segments_;
  size_t module_;
};

}  // namespace

Extent ThreadLocalBlock::on_this_thread() const {
  const std::array<size_t, 2> index{module, 0};
  const uintptr_t begin = address(thread_local_address(index.data()));
  return {begin, begin + bytes};
}

ExtensionVariables extension_variables(const std::unordered_set<const void*>& code) {
  std::vector<std::pair<std::string, ExtensionVariables>> found;
  auto visit = [&](const LoadedLibrary& library) {
    const auto is_inside = [&](const void* at) {
      return !library.is_program() && library.holds(at);
    };
    if (library.may_be_extension() &&
        (std::ranges::any_of(code, is_inside) || library.registers_operators())) {
      found.emplace_back(library.path(), library.variables());
    }
  };
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* data) {
        (*static_cast<decltype(visit)*>(data))(LoadedLibrary(*info));
        return 0;
      },
      &visit);
  ExtensionVariables all;
  for (const auto& [path, variables] : found) {
    if (dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD) == nullptr) continue;
    std::ranges::copy(variables.shared, std::back_inserter(all.shared));
    std::ranges::copy(variables.thread_locals, std::back_inserter(all.thread_locals));
  }
  return all;
}

}  // namespace cudagraph_ext::detail
