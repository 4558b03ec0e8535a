#pragma once

#include <atomic>
#include <cstdint>

namespace cudagraph_ext::detail {

/// Told a function's name and its return address, on the thread that is about to run it.
inline std::atomic<void (*)(const char* name, uintptr_t caller)> on_stub_call = nullptr;

/// Code that tells `on_stub_call`, and then jumps to `function` with the registers and the stack
/// as it found them, so that it serves for any signature. `name` must last. Zero if none is left.
uintptr_t stub_for(uintptr_t function, const char* name);

bool is_stub(uintptr_t code);

}  // namespace cudagraph_ext::detail
