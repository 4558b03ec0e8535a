#include "loaded_library.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "../ir/words.h"

/// The ELF ABI's way to a thread's variable, by its module and its offset. No header declares it.
extern "C" void* thread_local_address(const size_t* index) __asm__("__tls_get_addr");

namespace cudagraph_ext::detail {
namespace {

/// Null unless it is loaded, which it then stays.
void* handle_of(const char* library) { return dlopen(library, RTLD_LAZY | RTLD_NOLOAD); }

}  // namespace

Extent ThreadLocalBlock::on_this_thread() const {
  const std::array<size_t, 2> index{module, offset};
  const uintptr_t begin = address(thread_local_address(index.data()));
  return {begin, begin + bytes};
}

LoadedLibrary::LoadedLibrary(const dl_phdr_info& info)
    : path(info.dlpi_name),
      base(info.dlpi_addr),
      segments(info.dlpi_phdr, info.dlpi_phdr + info.dlpi_phnum) {
  const std::string_view names = symbol_names();
  const std::vector<uintptr_t> own = values_of(DT_SONAME);
  name = own.empty() ? path.substr(path.rfind('/') + 1) : &names[own[0]];
  registers_operators = !is_torchs_or_nvidias() &&
                        has_one_of(names, {"_ZN5torch7Library", "aoti_torch_library_init"});
  if (const Segment* own_to_threads = find(PT_TLS); own_to_threads && info.dlpi_tls_modid != 0) {
    thread_locals = {info.dlpi_tls_modid, own_to_threads->p_memsz};
  }
}

std::vector<LoadedLibrary> LoadedLibrary::all() {
  std::vector<LoadedLibrary> found;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* to) {
        static_cast<decltype(found)*>(to)->push_back(LoadedLibrary(*info));
        return 0;
      },
      &found);
  return found;
}

std::string LoadedLibrary::file() const { return is_program() ? "/proc/self/exe" : path; }

bool LoadedLibrary::is_torchs_or_nvidias() const {
  return starts_with_one_of(
      name, {"libtorch.", "libtorch_", "libc10", "libcudagraph_ext.", "libcuda.", "libcudart",
             "libcublas", "libcudnn", "libcufft", "libcurand", "libcusolver", "libcusparse",
             "libnccl", "libnvrtc", "libnvJitLink", "libnvjpeg"});
}

bool LoadedLibrary::is_runtime() const {
  return starts_with_one_of(
      name, {"ld-linux", "libc.", "libm.", "libdl.", "librt.", "libpthread.", "libgcc_s",
             "libstdc++", "libc++", "libgomp", "libiomp", "libomp", "libpython", "libjemalloc",
             "libtcmalloc", "libmimalloc"});
}

bool LoadedLibrary::holds(uintptr_t at) const {
  return std::ranges::any_of(
      segments, [&](const Segment& it) { return it.p_type == PT_LOAD && extent(it).has(at); });
}

std::vector<Extent> LoadedLibrary::code() const {
  std::vector<Extent> found;
  for (const Segment& segment : segments) {
    if (segment.p_type == PT_LOAD && (segment.p_flags & PF_X) != 0)
      found.push_back(extent(segment));
  }
  return found;
}

Extent LoadedLibrary::sealed() const {
  const Segment* segment = find(PT_GNU_RELRO);
  return segment == nullptr ? Extent() : extent(*segment);
}

std::vector<Extent> LoadedLibrary::variables() const {
  std::vector<Extent> found;
  for (const Segment& segment : segments) {
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) == 0) continue;
    Extent part = extent(segment);
    if (sealed().begin == part.begin) part.begin = sealed().end;
    if (part.begin < part.end) found.push_back(part);
  }
  return found;
}

Extent LoadedLibrary::loaders_words() const {
  const uintptr_t begin = table(DT_PLTGOT);
  return {begin, begin + 3 * sizeof(void*)};
}

bool LoadedLibrary::pin() const { return handle_of(path.c_str()) != nullptr; }

std::vector<Import> LoadedLibrary::imports() const {
  std::vector<Import> found;
  const auto* symbols = static_cast<const ElfW(Sym)*>(pointer(table(DT_SYMTAB)));
  const std::string_view names = symbol_names();
  for (const auto& [tag, size_tag] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    if (table(tag) == 0) continue;
    const std::span relocations(static_cast<const ElfW(Rela)*>(pointer(table(tag))),
                                values_of(size_tag).at(0) / sizeof(ElfW(Rela)));
    for (const ElfW(Rela) & relocation : relocations) {
      const ElfW(Sym)& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      // With a value, all libraries reach the function through this one.
      if (symbol.st_shndx != SHN_UNDEF || symbol.st_name == 0 || symbol.st_value != 0) continue;
      found.push_back(
          {&names[symbol.st_name], base + relocation.r_offset, ELF64_ST_TYPE(symbol.st_info)});
    }
  }
  return found;
}

std::vector<const LoadedLibrary*> LoadedLibrary::dependencies(
    const std::vector<LoadedLibrary>& loaded) const {
  std::vector<uintptr_t> places;
  // Only the loader knows all the names by which a library has been asked for.
  for (const uintptr_t offset : values_of(DT_NEEDED)) {
    void* handle = handle_of(&symbol_names()[offset]);
    const link_map* map = nullptr;
    if (handle && dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0)
      places.push_back(address(map->l_ld));
  }
  void* own = handle_of(path.c_str());
  for (const Import& import : imports()) {
    if (dlsym(own, import.name.data()) == nullptr) places.push_back(word_at(import.slot));
  }
  std::vector<const LoadedLibrary*> found;
  for (const LoadedLibrary& other : loaded) {
    if (std::ranges::any_of(places, [&](uintptr_t at) { return other.holds(at); }))
      found.push_back(&other);
  }
  return found;
}

Extent LoadedLibrary::extent(const Segment& segment) const {
  return {base + segment.p_vaddr, base + segment.p_vaddr + segment.p_memsz};
}

const LoadedLibrary::Segment* LoadedLibrary::find(uint32_t type) const {
  const auto found = std::ranges::find(segments, type, &Segment::p_type);
  return found == segments.end() ? nullptr : &*found;
}

std::vector<uintptr_t> LoadedLibrary::values_of(int64_t tag) const {
  std::vector<uintptr_t> values;
  const Segment* dynamic = find(PT_DYNAMIC);
  if (dynamic == nullptr) return values;
  for (const auto* entry = static_cast<const ElfW(Dyn)*>(pointer(extent(*dynamic).begin));
       entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) values.push_back(entry->d_un.d_val);
  }
  return values;
}

uintptr_t LoadedLibrary::table(int64_t tag) const {
  const std::vector<uintptr_t> values = values_of(tag);
  if (values.empty()) return 0;
  // The loader relocates such an address only where it can write it.
  return values[0] < base ? base + values[0] : values[0];
}

std::string_view LoadedLibrary::symbol_names() const {
  if (table(DT_STRTAB) == 0) return {};
  return {static_cast<const char*>(pointer(table(DT_STRTAB))), values_of(DT_STRSZ).at(0)};
}

}  // namespace cudagraph_ext::detail
