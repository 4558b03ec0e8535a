#include "extension_settings.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace cudagraph_ext::detail {
namespace {

/// A pointer comes before what it points to, which may be freed once the pointer has changed.
std::vector<Extent> environment_extents() {
  std::vector<Extent> extents{{address(&environ), address(&environ + 1)}};
  if (environ == nullptr) return extents;
  char** end = environ;
  while (*end != nullptr) ++end;
  extents.push_back({address(environ), address(end + 1)});
  for (const char* entry : std::span(environ, end)) {
    extents.push_back({address(entry), address(entry + std::strlen(entry) + 1)});
  }
  return extents;
}

}  // namespace

ExtensionSettings::ExtensionSettings(const ExtensionVariables& variables) {
  shared_.add(variables.shared);
  environment_.add(environment_extents());
  for (const ThreadLocalBlock& block : variables.thread_locals) {
    const Extent own = block.on_this_thread();
    locals_.push_back({block, own.begin});
    locals_.back().memory.add(std::array{own});
  }
}

bool ExtensionSettings::hold_on_this_thread() const {
  return std::ranges::all_of(locals_, [](const Local& local) {
    return local.memory.holds(local.block.on_this_thread().begin - local.begin);
  });
}

}  // namespace cudagraph_ext::detail
