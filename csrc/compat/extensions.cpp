#include "extensions.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <mutex>
#include <set>

#include "library_file.h"
#include "outside_calls.h"

namespace cudagraph_ext::detail {
namespace {

using Libraries = std::vector<const LoadedLibrary*>;

class Trusted {
 public:
  static Trusted& get() {
    static auto& instance = *new Trusted;
    return instance;
  }

  void add(const LoadedLibrary& library) {
    const std::lock_guard lock(mutex_);
    bases_.insert(library.base);
  }

  bool has(const LoadedLibrary& library) {
    const std::lock_guard lock(mutex_);
    return bases_.contains(library.base);
  }

 private:
  std::mutex mutex_;
  std::set<uintptr_t> bases_;
};

/// The path itself if its file has gone.
std::string without_links(const std::string& path) {
  char resolved[PATH_MAX];
  return realpath(path.c_str(), resolved) != nullptr ? resolved : path;
}

void add_with_dependencies(const LoadedLibrary& library, const std::vector<LoadedLibrary>& loaded,
                           bool untrusted_only, Libraries& to) {
  if (library.is_torchs_or_nvidias() || std::ranges::count(to, &library) > 0 ||
      (untrusted_only && Trusted::get().has(library)) || !library.pin()) {
    return;
  }
  to.push_back(&library);
  for (const LoadedLibrary* other : library.dependencies(loaded)) {
    if (!other->is_runtime() && !other->is_program())
      add_with_dependencies(*other, loaded, untrusted_only, to);
  }
}

/// All but the one in which pybind11 counts references, in any build without `NDEBUG`.
void add_thread_locals(const LoadedLibrary& library, std::vector<ThreadLocalBlock>& to) {
  const ThreadLocalBlock& all = library.thread_locals;
  if (all.bytes == 0) return;
  const auto& symbols = variable_symbols(library);
  const auto counter =
      std::ranges::find(symbols, "_ZZN8pybind116handle15inc_ref_counterEmE7counter", &Symbol::name);
  const Extent left_out = counter == symbols.end() ? Extent() : counter->offsets;
  for (const Extent part : {Extent{0, left_out.begin}, {left_out.end, all.bytes}}) {
    if (part.begin < part.end) to.push_back({all.module, part.bytes(), part.begin});
  }
}

}  // namespace

bool ExtensionVariables::add(const ExtensionVariables& more) {
  const size_t count = shared.size();
  for (const Extent extent : more.shared) {
    if (std::ranges::count(shared, extent.begin, &Extent::begin) == 0) shared.push_back(extent);
  }
  for (const ThreadLocalBlock& block : more.thread_locals) {
    if (std::ranges::count(thread_locals, block) == 0) thread_locals.push_back(block);
  }
  return shared.size() > count;
}

ExtensionVariables Extensions::add(const NativeFunction& function,
                                   const std::vector<LoadedLibrary>& loaded) {
  Libraries guarded;
  Libraries doubted;
  for (const LoadedLibrary& library : loaded) {
    const bool has_code = std::ranges::any_of(
        function.code, [&](const void* code) { return library.holds(address(code)); });
    if (has_code || (function.is_operator && library.registers_operators)) {
      add_with_dependencies(library, loaded, false, guarded);
    }
    if (has_code && !library.is_runtime()) add_with_dependencies(library, loaded, true, doubted);
  }
  for (const LoadedLibrary* library : doubted) {
    if (std::ranges::count(untrusted, library->base, &LoadedLibrary::base) > 0) continue;
    if (auto* missed = intercept_outside_calls(*library, guarded, loaded)) unseen_function = missed;
    untrusted.push_back(*library);
  }
  has_untrusted_function |= !doubted.empty() && !function.is_operator;

  ExtensionVariables own;
  for (const LoadedLibrary* library : guarded) {
    std::ranges::copy(library->variables(), std::back_inserter(own.shared));
    add_thread_locals(*library, own.thread_locals);
  }
  for (const Extent closure : function.closures) {
    own.shared.push_back(closure);
    if (!doubted.empty()) untrusted_closures.push_back(closure);
  }
  return variables.add(own) ? own : ExtensionVariables();
}

bool trust_libraries(const std::string& path) {
  if (path.empty()) return false;
  const std::string wanted = without_links(path);
  bool found = false;
  for (const LoadedLibrary& library : LoadedLibrary::all()) {
    const std::string file = without_links(library.file());
    const bool matches = library.name == path || file == wanted || file.starts_with(wanted + "/");
    if (!matches || !library.pin()) continue;
    Trusted::get().add(library);
    exempt_calls(library, library.code());  // It may have been intercepted already.
    found = true;
  }
  return found;
}

}  // namespace cudagraph_ext::detail
