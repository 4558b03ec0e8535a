#pragma once

#include <ATen/core/ivalue.h>

#include <map>
#include <set>
#include <vector>

#include "../compat/extension_settings.h"

namespace cudagraph_ext::detail {

struct OperatorFacts;

/// What an observed call has to do with extensions. Each function is noted before it runs.
class ExtensionLog {
 public:
  void note_function(const NativeFunction& function);
  void note_operator(const OperatorFacts& facts, c10::ArrayRef<const c10::IValue> arguments);

  /// Whether their settings are as they were before the call first ran each.
  [[nodiscard]] bool settings_are_unchanged() const;

  /// A number or an object that an operator of an untrusted library was given.
  struct Argument {
    uintptr_t word = 0;
    const OperatorFacts* facts = nullptr;

    auto operator<=>(const Argument&) const = default;
  };

  Extensions extensions;
  std::set<Argument> arguments;

 private:
  /// Returns whether it is untrusted.
  bool add(const NativeFunction& function);

  std::vector<LoadedLibrary> loaded_;
  std::set<const void*> functions_;
  std::map<const OperatorFacts*, bool> operators_;  ///< And whether each is untrusted.
  std::vector<ExtensionSettings> settings_before_;
};

}  // namespace cudagraph_ext::detail
