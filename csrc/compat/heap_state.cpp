#include "heap_state.h"

#include <dlfcn.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <fstream>

#include "../ir/words.h"
#include "dispatch_table.h"
#include "library_file.h"

namespace cudagraph_ext::detail {
namespace {

/// A program that is not position-independent has its heap below this, where a size or a float may
/// pass for an address.
constexpr uintptr_t kLowEnd = uintptr_t{1} << 32;

/// Calls `visit` with the place of each aligned word that is not zero, until it returns true.
bool any_word(Extent extent, auto visit) {
  constexpr size_t kWord = sizeof(uintptr_t);
  for (uintptr_t at = (extent.begin + kWord - 1) & -kWord; at + kWord <= extent.end; at += kWord) {
    if (word_at(at) != 0 && visit(at)) return true;
  }
  return false;
}

/// Whether it is one that the headers of torch, pybind11 or CUDA give an extension. Those hold
/// registrations and types, and nothing of its author's.
bool is_bookkeeping(std::string_view name) {
  if (has_one_of(name, {"TORCH_LIBRARY"}) && has_one_of(name, {"_static_init_"})) return true;
  if (has_one_of(name, {"@GLIBC"})) return true;  // A program's copy, as of `environ`.
  if (has_one_of(name, {"__device_stub__"}) && name.ends_with("8__handle")) return true;
  if (has_one_of(name, {"__cudaFatCubinHandle", "__nv_fatbinhandle", "__nv_cudaEntityRegister"}) ||
      starts_with_one_of(name, {"libcudart_static_", "__cudart", "DW.ref."})) {
    return true;
  }
  // The namespace follows the marks of a mangled name, a local variable and a qualified name.
  const std::string_view scope = name.substr(std::min(name.size(), name.find_first_not_of("_ZNK")));
  return name.starts_with("_Z") &&
         starts_with_one_of(scope, {"3c10", "8pybind11", "6cudart", "3cub", "6thrust"});
}

/// Whether a Python object lies there, and its class is one of these symbols.
bool has_python_class(uintptr_t object, Words symbols) {
  Dl_info type{};
  return dladdr(pointer(word_at(object + sizeof(void*))), &type) != 0 &&
         type.dli_sname != nullptr && is_one_of(type.dli_sname, symbols);
}

/// A static Python class, or the definition of a module.
bool is_python_definition(Extent variable) {
  return variable.bytes() > 2 * sizeof(void*) &&
         has_python_class(variable.begin, {"PyType_Type", "PyModuleDef_Type"});
}

/// Whether a word points to code of the runtime's, and it was not the loader that put it there.
bool is_looked_up(const std::vector<Import>& imports, uintptr_t at, const LoadedLibrary& definer) {
  return definer.is_runtime() &&
         std::ranges::any_of(definer.code(), [&](Extent it) { return it.has(word_at(at)); }) &&
         std::ranges::count(imports, at, &Import::slot) == 0;
}

class HeapSearch {
 public:
  HeapSearch(const Extensions& extensions, const HostMemory& memory)
      : extensions_(extensions), memory_(memory) {}

  std::optional<HeapState> run() {
    for (const LoadedLibrary& library : extensions_.untrusted) {
      for (const Extent variables : library.variables()) {
        if (search(library, variables, false)) return found_;
      }
      const ThreadLocalBlock& block = library.thread_locals;
      if (block.bytes > 0 && search(library, block.on_this_thread(), true)) return found_;
    }
    for (const Extent closure : extensions_.untrusted_closures) {
      if (any_word(closure, [&](uintptr_t at) { return may_be_state(word_at(at)); })) {
        return HeapState{HeapState::Kind::Closure, "", extensions_.untrusted.front().file()};
      }
    }
    return std::nullopt;
  }

 private:
  /// A stale pointer in a lambda's padding cannot be told from a capture. It often leads to a
  /// Python string, which never changes.
  [[nodiscard]] bool may_be_state(uintptr_t word) const {
    const bool may_be_object = word % sizeof word == 0 && memory_.is_readable(word + sizeof word);
    return memory_.is_heap(word) && !(may_be_object && has_python_class(word, {"PyUnicode_Type"}));
  }

  /// As a plug-in is, which the extension has loaded by itself.
  [[nodiscard]] bool is_unguarded(const LoadedLibrary& library) const {
    const auto is_guarded = [&](Extent it) {
      return std::ranges::count(extensions_.variables.shared, it.begin, &Extent::begin) > 0;
    };
    return !library.is_program() && !library.is_runtime() && !library.is_torchs_or_nvidias() &&
           std::ranges::none_of(library.variables(), is_guarded);
  }

  bool search(const LoadedLibrary& library, Extent variables, bool are_thread_local) {
    const uintptr_t origin = are_thread_local ? variables.begin : library.base;
    const Extent loaders = library.loaders_words();
    const std::vector<Import> imports = library.imports();
    return any_word(variables, [&](uintptr_t at) {
      const uintptr_t word = word_at(at);
      if (library.holds(word) || variables.has(word) || loaders.has(at)) return false;
      const LoadedLibrary* other = memory_.library_at(word);
      const bool is_function = other != nullptr && is_looked_up(imports, at, *other);
      if (!is_function && (other != nullptr ? !is_unguarded(*other) : !memory_.is_heap(word)))
        return false;
      if ((word < kLowEnd && is_as_in_file(library, at)) || points_to_operator(word)) return false;
      const auto& symbols = variable_symbols(library);
      const auto symbol = std::ranges::find_if(symbols, [&](const Symbol& it) {
        return it.is_thread_local == are_thread_local && it.offsets.has(at - origin);
      });
      if (symbol == symbols.end()) {
        found_ = {HeapState::Kind::Unnamed, "", library.file()};
        return other == nullptr;  // Else it is a slot of the loader's.
      }
      if (!symbol->offsets.has(at - origin + sizeof word - 1)) return false;  // It is too small.
      found_ = {is_function ? HeapState::Kind::Function : HeapState::Kind::Variable, symbol->name,
                library.file()};
      return !is_bookkeeping(symbol->name) &&
             !is_python_definition({origin + symbol->offsets.begin, origin + symbol->offsets.end});
    });
  }

  /// As a static `OperatorHandle` does. The operator is traced when it is called.
  bool points_to_operator(uintptr_t word) {
    if (operators_.empty()) operators_ = words_of_operator_handles();
    return std::ranges::binary_search(operators_, word);
  }

  const Extensions& extensions_;
  const HostMemory& memory_;
  std::vector<uintptr_t> operators_;
  HeapState found_;
};

}  // namespace

HostMemory::HostMemory() {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    Extent it;
    char access = '-';
    std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " %c", &it.begin, &it.end, &access);
    if (access == 'r') readable_.push_back(it);
  }
  std::ranges::sort(readable_, {}, &Extent::end);
}

bool HostMemory::is_readable(uintptr_t at) const {
  const auto found = std::ranges::upper_bound(readable_, at, {}, &Extent::end);
  return found != readable_.end() && found->has(at);
}

const LoadedLibrary* HostMemory::library_at(uintptr_t at) const {
  if (!is_readable(at)) return nullptr;
  const auto found = std::ranges::find_if(libraries_, [&](auto& it) { return it.holds(at); });
  return found == libraries_.end() ? nullptr : &*found;
}

/// By the sizes that `malloc` keeps before a block and before the next one.
bool HostMemory::starts_block(uintptr_t at) const {
  constexpr uintptr_t kFlags = 7;
  constexpr uintptr_t kPreviousInUse = 1;
  const auto header = [&](uintptr_t block) {
    return is_readable(block - sizeof block) ? word_at(block - sizeof block) : 0;
  };
  const auto is_size = [](uintptr_t it) { return it >= 32 && it < kLowEnd && (it & 14) == 0; };
  const uintptr_t next = at + (header(at) & ~kFlags);
  return is_size(header(at)) && is_size(header(next)) && (header(next) & kPreviousInUse) != 0;
}

bool HostMemory::is_heap(uintptr_t at) const {
  if (!is_readable(at) || library_at(at) != nullptr) return false;
  if (at >= kLowEnd) return true;
  const bool is_round = at % 4096 == 0 || at % 1'000'000 == 0;
  return at % sizeof at == 0 && (!is_round || starts_block(at));
}

std::optional<HeapState> find_heap_state(const Extensions& extensions, const HostMemory& memory) {
  return HeapSearch(extensions, memory).run();
}

}  // namespace cudagraph_ext::detail
