#include "outside_calls.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "../ir/words.h"
#include "call_stubs.h"
#include "library_file.h"

namespace cudagraph_ext::detail {
namespace {

// What these do follows from their arguments and the environment, which guards cover.
// clang-format off
constexpr auto kRepeatableFunctions = std::to_array<const char*>({
    // Memory, text and numbers in C
    "malloc", "calloc", "realloc", "free", "aligned_alloc", "posix_memalign", "memcpy", "memmove",
    "memset", "memcmp", "memchr", "bcmp", "__mem*_chk", "strlen", "strnlen", "str*cmp", "str*cpy",
    "stpcpy", "str*cat", "strchr", "strrchr", "strstr", "str*spn", "strdup", "__st[rp]*_chk",
    "strto[dflu]*", "__isoc*_strto*", "ato[fil]", "atoll", "sscanf", "__isoc*_sscanf", "sprintf",
    "snprintf", "vsnprintf", "__s*printf_chk", "__vsnprintf_chk", "tolower", "toupper", "__ctype_*",
    "abs", "labs", "llabs", "qsort", "bsearch", "getenv", "secure_getenv", "__errno_location",
    // What a compiler calls by itself, and locks
    "__tls_get_addr", "__cxa_*", "__dynamic_cast", "__gxx_personality_*", "__once_proxy",
    "pthread_once", "pthread_mutex_*", "pthread_rwlock_*",
    // C++: new and delete, strings, containers, exceptions, and formatting without a file
    "_Zn[wa]*", "_Zd[la]*", "_ZNSaI*", "_ZN*St7__cxx1112basic_string*", "_ZSt*_Rb_tree_*",
    "_ZN*St8__detail*", "_ZSt11_Hash_bytes*", "_ZN*St19_Sp_make_shared_tag*", "_ZSt*__throw_*",
    "_ZN*St*exception*", "_ZN*St1?*_error[CD4]*", "_ZN*St7__cxx111[589]basic_*string*", "_ZNSo*",
    "_ZStls*", "_ZSt16__ostream_insert*", "_ZNSt8ios_base[CD]*", "_ZNSt9basic_ios*",
    "_ZNSt6locale[CD]?Ev",
    // Python: releasing the GIL, errors, and the values and containers that a binding converts.
    // Taking the GIL is not here, since an operator does that to read an object that it has kept.
    "PyEval_SaveThread", "PyEval_RestoreThread", "PyGILState_Check", "PyGILState_GetThisThreadState",
    "*PyThreadState_*Get", "PyThreadState_GetUnchecked", "PyThread_tss_*",
    "PyInterpreterState_Get", "PyErr_Occurred", "PyErr_Clear", "PyErr_Fetch", "PyErr_Restore",
    "PyErr_ExceptionMatches", "_Py_Dealloc", "Py_??cRef", "_Py_??cRef*", "PyMem_*", "*PyArg_*",
    "*Py_BuildValue*", "PyLong_*", "PyFloat_*", "PyComplex_*", "PyBool_*", "PyNumber_*",
    "PyBytes_*", "PyByteArray_*", "*PyUnicode_*", "PyTuple_*", "PyList_*", "*PyDict_*",
    "PySequence_*", "PySlice_*", "PyCapsule_GetName", "PyCapsule_GetPointer", "Py*_Check",
    "PyObject_GetIter", "PyIter_Next", "PyObject_Size", "PyObject_IsTrue", "PyObject_IsInstance",
    "PyObject_RichCompare*", "PyObject_GetBuffer", "PyBuffer_*", "PyType_IsSubtype",
    "PyType_GetFlags", "PyObject_[GS]etItem",
    // The slots of Python's classes, whose addresses are compared
    "PyObject_Generic*", "PyType_Generic*", "*PyObject_*NotImplemented", "PyObject_SelfIter",
    "PyObject_Free", "PyObject_GC_*", "PyVectorcall_*",
});
// clang-format on

bool is_repeatable(const Import& import, const LoadedLibrary& definer) {
  // Torch exports some of the standard library's functions too.
  const bool is_standard = starts_with_one_of(import.name, {"_ZS", "_ZNS", "_ZNKS"});
  return (definer.is_torchs_or_nvidias() && !is_standard) ||
         starts_with_one_of(definer.name, {"libm.", "libgcc_s."}) ||
         std::ranges::any_of(kRepeatableFunctions, [&](const char* pattern) {
           return fnmatch(pattern, import.name.data(), 0) == 0;
         });
}

/// An import has no type if the library was not linked with its definition, as with Python's.
bool is_function(const Import& import, uintptr_t target) {
  if (import.type != STT_NOTYPE) return import.type == STT_FUNC;
  Dl_info place{};
  void* symbol = nullptr;
  return dladdr1(pointer(target), &place, &symbol, RTLD_DL_SYMENT) != 0 && symbol != nullptr &&
         ELF64_ST_TYPE(static_cast<const ElfW(Sym)*>(symbol)->st_info) == STT_FUNC;
}

/// Returns whether it could.
bool overwrite(const LoadedLibrary& library, uintptr_t slot, uintptr_t old, uintptr_t stub) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const auto page_bytes = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t page = slot & -page_bytes;
  // The loader leaves the last, partial page writable.
  const bool is_sealed = library.sealed().has(slot) && page + page_bytes <= library.sealed().end;
  if (is_sealed && mprotect(pointer(page), page_bytes, PROT_READ | PROT_WRITE) != 0) return false;
  // A slot may be a variable, which its library has set meanwhile.
  std::atomic_ref(*static_cast<uintptr_t*>(pointer(slot))).compare_exchange_strong(old, stub);
  if (is_sealed) mprotect(pointer(page), page_bytes, PROT_READ);
  return true;
}

/// The code whose calls are no objection, for each library.
class Exemptions {
 public:
  static Exemptions& get() {
    static auto& instance = *new Exemptions;
    return instance;
  }

  /// Returns whether the library is new.
  bool add(const LoadedLibrary& library, const std::vector<Extent>& code) {
    const std::lock_guard lock(mutex_);
    const auto [entry, is_new] = by_base_.try_emplace(library.base);
    std::ranges::copy(code, std::back_inserter(entry->second));
    return is_new;
  }

  bool has(uintptr_t code) {
    const std::lock_guard lock(mutex_);
    return std::ranges::any_of(by_base_, [&](const auto& library) {
      return std::ranges::any_of(library.second, [&](Extent it) { return it.has(code); });
    });
  }

 private:
  std::mutex mutex_;
  std::map<uintptr_t, std::vector<Extent>> by_base_;
};

}  // namespace

const char* intercept_outside_calls(const LoadedLibrary& library,
                                    const std::vector<const LoadedLibrary*>& guarded,
                                    const std::vector<LoadedLibrary>& loaded) {
  if (Exemptions::get().add(library, {})) exempt_calls(library, cuda_runtime_code(library));
  const char* missed = nullptr;
  for (const Import& import : library.imports()) {
    const uintptr_t target = word_at(import.slot);
    const auto definer = std::ranges::find_if(loaded, [&](auto& it) { return it.holds(target); });
    if (definer == loaded.end() || std::ranges::count(guarded, &*definer) > 0 || is_stub(target) ||
        is_repeatable(import, *definer) || !is_function(import, target)) {
      continue;
    }
    const uintptr_t stub = stub_for(target, import.name.data());
    if (stub == 0 || !overwrite(library, import.slot, target, stub)) missed = import.name.data();
  }
  return missed;
}

void exempt_calls(const LoadedLibrary& library, const std::vector<Extent>& code) {
  Exemptions::get().add(library, code);
}

bool is_exempt(uintptr_t caller) { return Exemptions::get().has(caller); }

}  // namespace cudagraph_ext::detail
