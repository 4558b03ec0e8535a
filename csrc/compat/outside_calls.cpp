#include "outside_calls.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <set>
#include <utility>

namespace cudagraph_ext::detail {
namespace {

// Each takes at most six integers or pointers, and returns one, so one signature forwards them all.
// clang-format off
constexpr auto kOutsideFunctions = std::to_array<const char*>({
    // Files and sockets
    "open", "open64", "__open_2", "__open64_2", "openat", "openat64", "fopen", "fopen64", "popen",
    "opendir", "access", "stat", "stat64", "__xstat", "__xstat64", "shm_open", "read", "__read_chk",
    "pread", "pread64", "__pread_chk", "__pread64_chk", "recv", "recvfrom", "recvmsg",
    "_ZNSt13basic_filebufIcSt11char_traitsIcEE4openEPKcSt13_Ios_Openmode",
    "_ZNSt13basic_fstreamIcSt11char_traitsIcEEC1EPKcSt13_Ios_Openmode",
    "_ZNSt14basic_ifstreamIcSt11char_traitsIcEE4openEPKcSt13_Ios_Openmode",
    "_ZNSt14basic_ifstreamIcSt11char_traitsIcEEC1EPKcSt13_Ios_Openmode",
    "_ZNSt14basic_ifstreamIcSt11char_traitsIcEE4openERKNSt7__cxx1112basic_stringIcS1_SaIcEEESt13_Ios_Openmode",
    "_ZNSt14basic_ifstreamIcSt11char_traitsIcEEC1ERKNSt7__cxx1112basic_stringIcS1_SaIcEEESt13_Ios_Openmode",
    "_ZNSt10filesystem6statusERKNS_7__cxx114pathE",
    // Clocks
    "time", "clock", "clock_gettime", "gettimeofday", "timespec_get",
    "_ZNSt6chrono3_V212system_clock3nowEv", "_ZNSt6chrono3_V212steady_clock3nowEv",
    // Generators
    "rand", "random", "lrand48", "mrand48", "getrandom", "getentropy",
    "_ZNSt13random_device9_M_getvalEv",
    // What others keep for it, and the attributes that no Python code names
    "pthread_getspecific", "PyModule_GetState", "PyType_GetModuleState", "PyImport_ImportModule",
    "PyImport_Import", "PyImport_AddModule", "PySys_GetObject", "PyObject_GetAttr",
    "PyObject_GetAttrString",
});
// clang-format on

using Forwarded = uintptr_t (*)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);

std::array<Forwarded, kOutsideFunctions.size()> real_functions;

template <size_t kIndex>
uintptr_t forward_outside_call(uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e,
                               uintptr_t f) {
  if (const auto listener = on_outside_call.load()) listener(kOutsideFunctions[kIndex]);
  return real_functions[kIndex](a, b, c, d, e, f);
}

constexpr auto kForwarders = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array<Forwarded, sizeof...(kIndex)>{forward_outside_call<kIndex>...};
}
(std::make_index_sequence<kOutsideFunctions.size()>());

/// What the slot leads to, or will lead to once the loader has bound it.
Forwarded target_of(const LoadedLibrary& library, const Import& import) {
  void* target = pointer(word_at(import.slot));
  if (library.holds(address(target))) target = dlsym(RTLD_DEFAULT, import.name.data());
  return reinterpret_cast<Forwarded>(target);
}

void overwrite(const LoadedLibrary& library, uintptr_t slot, Forwarded function) {
  const auto page_bytes = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t page = slot & -page_bytes;
  // The loader leaves the last, partial page writable.
  const bool is_sealed = library.sealed().has(slot) && page + page_bytes <= library.sealed().end;
  if (is_sealed && mprotect(pointer(page), page_bytes, PROT_READ | PROT_WRITE) != 0) return;
  std::atomic_ref(*static_cast<Forwarded*>(pointer(slot))).store(function);
  if (is_sealed) mprotect(pointer(page), page_bytes, PROT_READ);
}

}  // namespace

void intercept_outside_calls(const LoadedLibrary& library) {
  static std::mutex mutex;
  static auto& done = *new std::set<uintptr_t>;
  const std::lock_guard lock(mutex);
  if (!done.insert(library.base).second) return;
  for (const Import& import : library.imports()) {
    const auto index = static_cast<size_t>(std::ranges::find(kOutsideFunctions, import.name) -
                                           kOutsideFunctions.begin());
    if (index == kOutsideFunctions.size()) continue;
    const Forwarded target = target_of(library, import);
    if (real_functions[index] == nullptr) real_functions[index] = target;
    if (target != nullptr) overwrite(library, import.slot, kForwarders[index]);
  }
}

}  // namespace cudagraph_ext::detail
