#include "call_stubs.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <mutex>

// Each stub puts its number in a scratch register. Their common part saves the registers that can
// hold arguments, and asks `cudagraph_ext_enter_stub` where to go on.
#if defined(__x86_64__)
asm(R"(
  .macro stub_head
    endbr64
    mov $.Lstub_number, %r11d
    jmp .Lstub_common
  .endm
  .macro stub_common
    .irp name, rdi, rsi, rdx, rcx, r8, r9, r10, rax
      push %\name
      .cfi_adjust_cfa_offset 8
    .endr
    sub $136, %rsp
    .cfi_adjust_cfa_offset 136
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
      movups %xmm\n, 16*\n(%rsp)
    .endr
    mov %r11, %rdi
    mov 200(%rsp), %rsi
    call cudagraph_ext_enter_stub
    mov %rax, %r11
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
      movups 16*\n(%rsp), %xmm\n
    .endr
    add $136, %rsp
    .cfi_adjust_cfa_offset -136
    .irp name, rax, r10, r9, r8, rcx, rdx, rsi, rdi
      pop %\name
      .cfi_adjust_cfa_offset -8
    .endr
    jmp *%r11
  .endm
)");
#elif defined(__aarch64__)
asm(R"(
  .macro stub_head
    hint 34
    mov x17, .Lstub_number
    b .Lstub_common
  .endm
  .macro stub_common
    sub sp, sp, 208
    .cfi_adjust_cfa_offset 208
    str x30, [sp, 200]
    .cfi_offset x30, -8
    str x8, [sp, 192]
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
      str q\n, [sp, 16*\n]
      str x\n, [sp, 128+8*\n]
    .endr
    mov x0, x17
    mov x1, x30
    bl cudagraph_ext_enter_stub
    mov x17, x0
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
      ldr q\n, [sp, 16*\n]
      ldr x\n, [sp, 128+8*\n]
    .endr
    ldr x8, [sp, 192]
    ldr x30, [sp, 200]
    .cfi_restore x30
    add sp, sp, 208
    .cfi_adjust_cfa_offset -208
    br x17
  .endm
)");
#else
#error "CUDA runs on x86-64 and AArch64 only."
#endif

asm(R"(
  .pushsection .text
  .globl cudagraph_ext_stubs
  .hidden cudagraph_ext_stubs
  .balign 16
cudagraph_ext_stubs:
  .cfi_startproc
  .set .Lstub_number, 0
  .rept 4096
    stub_head
    .balign 16
    .set .Lstub_number, .Lstub_number + 1
  .endr
.Lstub_common:
  stub_common
  .cfi_endproc
  .popsection
)");

extern "C" [[gnu::visibility("hidden")]] void cudagraph_ext_stubs();

namespace cudagraph_ext::detail {
namespace {

// As above. Libraries share the stub of a function, and the runtime has few that are in use.
constexpr size_t kStubCount = 4096;
constexpr size_t kStubBytes = 16;

struct StubTarget {
  uintptr_t function = 0;
  const char* name = nullptr;
};

std::array<StubTarget, kStubCount> stub_targets;

uintptr_t first_stub() { return reinterpret_cast<uintptr_t>(&cudagraph_ext_stubs); }

}  // namespace

extern "C" [[gnu::used, gnu::visibility("hidden")]] uintptr_t cudagraph_ext_enter_stub(
    size_t number, uintptr_t caller) noexcept {
  const int error = errno;
  if (const auto listener = on_stub_call.load()) listener(stub_targets[number].name, caller);
  errno = error;
  return stub_targets[number].function;
}

uintptr_t stub_for(uintptr_t function, const char* name) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  auto* target = std::ranges::find_if(
      stub_targets, [&](const StubTarget& it) { return it.function == function || !it.function; });
  if (target == stub_targets.end()) return 0;
  if (target->function == 0) *target = {function, name};
  return first_stub() + (target - stub_targets.begin()) * kStubBytes;
}

bool is_stub(uintptr_t code) { return code - first_stub() < kStubCount * kStubBytes; }

}  // namespace cudagraph_ext::detail
