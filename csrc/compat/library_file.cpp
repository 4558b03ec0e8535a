#include "library_file.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>

#include "../ir/words.h"

namespace cudagraph_ext::detail {
namespace {

class ElfFile {
 public:
  explicit ElfFile(const std::string& path) : file_(path, std::ios::binary | std::ios::ate) {
    if (file_) bytes_ = static_cast<size_t>(file_.tellg());
  }

  /// Empty if the file does not have them all.
  template <class Item>
  std::vector<Item> read(size_t offset, size_t count) {
    if (offset > bytes_ || count > (bytes_ - offset) / sizeof(Item)) return {};
    std::vector<Item> items(count);
    file_.seekg(static_cast<std::streamoff>(offset));
    file_.read(reinterpret_cast<char*>(items.data()),
               static_cast<std::streamsize>(count * sizeof(Item)));
    return file_ ? items : std::vector<Item>();
  }

 private:
  std::ifstream file_;
  size_t bytes_ = 0;
};

/// By its segments and its notes, among which is the hash of its build.
bool is_file_of(const LoadedLibrary& library, ElfFile& file, const ElfW(Ehdr) & header) {
  const auto same = [](const auto& read, const void* loaded, size_t count) {
    return read.size() == count && std::memcmp(read.data(), loaded, count * sizeof read[0]) == 0;
  };
  const auto segments = file.read<LoadedLibrary::Segment>(header.e_phoff, header.e_phnum);
  return same(segments, library.segments.data(), library.segments.size()) &&
         std::ranges::all_of(segments, [&](const LoadedLibrary::Segment& it) {
           return it.p_type != PT_NOTE || same(file.read<char>(it.p_offset, it.p_filesz),
                                               pointer(library.base + it.p_vaddr), it.p_filesz);
         });
}

/// Those in the sections that have this flag.
std::vector<Symbol> read_symbols(const LoadedLibrary& library, uint64_t flag) {
  ElfFile file(library.file());
  const auto header = file.read<ElfW(Ehdr)>(0, 1);
  if (header.empty() || !is_file_of(library, file, header[0])) return {};
  const auto sections = file.read<ElfW(Shdr)>(header[0].e_shoff, header[0].e_shnum);
  const auto table = std::ranges::find(sections, ElfW(Word){SHT_SYMTAB}, &ElfW(Shdr)::sh_type);
  if (table == sections.end() || table->sh_link >= sections.size()) return {};
  const ElfW(Shdr)& strings = sections[table->sh_link];
  std::vector<char> names = file.read<char>(strings.sh_offset, strings.sh_size);
  names.push_back('\0');

  std::vector<Symbol> found;
  for (const auto& it :
       file.read<ElfW(Sym)>(table->sh_offset, table->sh_size / sizeof(ElfW(Sym)))) {
    const bool is_wanted =
        it.st_shndx < sections.size() && (sections[it.st_shndx].sh_flags & flag) != 0;
    if (!is_wanted || it.st_size == 0 || it.st_name >= names.size()) continue;
    found.push_back({&names[it.st_name],
                     {it.st_value, it.st_value + it.st_size},
                     ELF64_ST_TYPE(it.st_info) == STT_TLS,
                     ELF64_ST_BIND(it.st_info) != STB_LOCAL});
  }
  return found;
}

/// A user's function may begin with `cuda` too, so those count only if the shared runtime has them.
bool is_cuda_runtimes(const std::string& function) {
  return starts_with_one_of(function, {"libcudart_static_", "__cuda"}) ||
         (function.starts_with("cuda") && dlsym(RTLD_DEFAULT, function.c_str()) != nullptr);
}

}  // namespace

const std::vector<Symbol>& variable_symbols(const LoadedLibrary& pinned) {
  static std::mutex mutex;
  static auto& known = *new std::map<uintptr_t, std::vector<Symbol>>;
  const std::lock_guard lock(mutex);
  const auto [entry, is_new] = known.try_emplace(pinned.base);
  if (is_new) entry->second = read_symbols(pinned, SHF_WRITE);
  return entry->second;
}

std::vector<Extent> cuda_runtime_code(const LoadedLibrary& library) {
  std::vector<Extent> found;
  for (const Symbol& it : read_symbols(library, SHF_EXECINSTR)) {
    if (!it.is_exported && is_cuda_runtimes(it.name))
      found.push_back({library.base + it.offsets.begin, library.base + it.offsets.end});
  }
  return found;
}

bool is_as_in_file(const LoadedLibrary& library, uintptr_t at) {
  return std::ranges::any_of(library.segments, [&](const LoadedLibrary::Segment& it) {
    const uintptr_t offset = at - library.base - it.p_vaddr;
    return it.p_type == PT_LOAD && offset < it.p_filesz &&
           ElfFile(library.file()).read<uintptr_t>(it.p_offset + offset, 1) ==
               std::vector{word_at(at)};
  });
}

}  // namespace cudagraph_ext::detail
