#include "extension_log.h"

#include <algorithm>

#include "../compat/dispatch_table.h"
#include "operator_facts.h"

namespace cudagraph_ext::detail {
namespace {

/// Calls `visit` with each word in an argument that may be a handle.
void for_each_word(const c10::IValue& value, auto visit) {
  if (value.isInt()) visit(static_cast<uintptr_t>(value.toInt()));
  if (value.isObject() || value.isCapsule()) visit(address(value.internalToPointer()));
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) for_each_word(item, visit);
}

}  // namespace

void ExtensionLog::note_function(const NativeFunction& function) {
  const void* key = !function.closures.empty() ? pointer(function.closures[0].begin)
                    : !function.code.empty()   ? function.code[0]
                                               : nullptr;
  if (functions_.insert(key).second) add(function);
}

void ExtensionLog::note_operator(const OperatorFacts& facts,
                                 c10::ArrayRef<const c10::IValue> given) {
  const auto [entry, is_new] = operators_.try_emplace(&facts);
  if (is_new) entry->second = add(native_kernels({facts.name, facts.overload}));
  if (!entry->second) return;
  for (const c10::IValue& value : given) {
    for_each_word(value, [&](uintptr_t word) { arguments.insert({word, &facts}); });
  }
}

bool ExtensionLog::add(const NativeFunction& function) {
  const auto is_loaded = [&](const void* code) {
    return std::ranges::any_of(loaded_, [&](auto& it) { return it.holds(address(code)); });
  };
  if (loaded_.empty() || !std::ranges::all_of(function.code, is_loaded)) {
    loaded_ = LoadedLibrary::all();
  }
  const ExtensionVariables variables = extensions.add(function, loaded_);
  // The first also has the environment.
  if (settings_before_.empty() || !variables.shared.empty())
    settings_before_.emplace_back(variables);
  return std::ranges::any_of(extensions.untrusted, [&](const LoadedLibrary& library) {
    return std::ranges::any_of(function.code, [&](auto* it) { return library.holds(address(it)); });
  });
}

bool ExtensionLog::settings_are_unchanged() const {
  return std::ranges::all_of(settings_before_, &ExtensionSettings::are_unchanged);
}

}  // namespace cudagraph_ext::detail
