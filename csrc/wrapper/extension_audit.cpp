#include "extension_audit.h"

#include <c10/util/Type.h>

#include "../compat/heap_state.h"
#include "../ir/printable.h"
#include "../trace/operator_facts.h"

namespace cudagraph_ext::detail {
namespace {

Reason unguarded(const std::string& cause, const std::string& file) {
  return because(printable(cause),
                 "If that never changes what it launches, call cg.trust_extension(" +
                     in_quotes(file) + ") first.");
}

/// A C name such as `f` would pass for a mangled type.
std::string demangled(const std::string& symbol) {
  return symbol.starts_with("_Z") ? c10::demangle(symbol.c_str()) : symbol;
}

std::optional<std::string> find_handle(Call& call, Watch& watch, const ExtensionLog& log,
                                       const HostMemory& memory) {
  for (const auto& [word, facts] : log.arguments) {
    if (memory.is_heap(word)) return "an argument of " + facts->name;
  }
  if (!log.extensions.has_untrusted_function) return std::nullopt;
  for (const NamedWord& it : call.user_call().words(watch)) {
    if (memory.is_heap(it.word)) return it.name;
  }
  return std::nullopt;
}

std::optional<Reason> audit_heap(const Extensions& extensions, const HostMemory& memory) {
  const std::optional<HeapState> state = find_heap_state(extensions, memory);
  if (!state) return std::nullopt;
  const std::string library = state->file.substr(state->file.rfind('/') + 1);
  if (state->kind == HeapState::Kind::Unnamed) {
    return unguarded(
        "runs an extension that may keep state on the heap, and has no symbols to tell (" +
            library + ")",
        state->file);
  }
  if (state->kind == HeapState::Kind::Function) {
    return unguarded("runs an extension that has looked up a function by itself (" +
                         demangled(state->variable) + " in " + library + ")",
                     state->file);
  }
  const std::string holder =
      state->kind == HeapState::Kind::Closure ? "a lambda's capture" : demangled(state->variable);
  return unguarded(
      "runs an extension that keeps state on the heap (" + holder + " in " + library + ")",
      state->file);
}

}  // namespace

std::optional<Reason> audit_extensions(const Extensions& extensions) {
  return extensions.untrusted.empty() ? std::nullopt : audit_heap(extensions, HostMemory());
}

std::optional<Reason> audit_extensions(Call& call, Watch& watch, const Trace& trace) {
  if (!trace.extension_log.settings_are_unchanged()) {
    return because("changes a variable that an extension keeps, such as a counter",
                   "Keep that state in a tensor, or call the extension outside the wrapper.");
  }
  const Extensions& extensions = trace.extension_log.extensions;
  if (extensions.untrusted.empty()) return std::nullopt;
  const HostMemory memory;
  if (auto reason = audit_heap(extensions, memory)) return reason;
  const std::string file = extensions.untrusted.front().file();
  const char* called = trace.outside_call;
  if (const char* function = called != nullptr ? called : extensions.unseen_function) {
    return unguarded("runs an extension that may look beyond its arguments and variables (" +
                         demangled(function) + ")",
                     file);
  }
  if (const auto handle = find_handle(call, watch, trace.extension_log, memory)) {
    return unguarded("may give an extension a handle to state on the heap (" + *handle + ")", file);
  }
  return std::nullopt;
}

}  // namespace cudagraph_ext::detail
