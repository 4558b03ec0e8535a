#include "copy_kernel.h"

// CUDA 12 also builds for GPUs before Volta, where each thread makes a copy of the parameters.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#define IN_PLACE
#else
#define IN_PLACE __grid_constant__
#endif

namespace cudagraph_ext::detail {
namespace {

__device__ void stamp(ClockState& clock, ClockReading* published) {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  if (published == nullptr) {
    clock.started = now;
    return;
  }
  ClockReading reading = clock.reading;
  reading.last = now - clock.started;
  reading.total += reading.last;
  const uint64_t margin = reading.shortest / 20;
  if (reading.last <= reading.shortest + margin) ++reading.repeats;
  if (reading.last < reading.shortest - margin) reading.repeats = 0;
  if (reading.count++ == 0 || reading.last < reading.shortest) reading.shortest = reading.last;
  clock.reading = reading;
  *published = reading;
}

template <class Word>
__device__ void copy_block(const char* __restrict__ from, char* __restrict__ to, uint32_t bytes) {
  const uint32_t words = bytes / sizeof(Word);
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < words; i += kCopyThreads) {
    reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const Word*>(from)[i];
  }
  const uint32_t rest = words * sizeof(Word) + threadIdx.x;
  if (rest < bytes) to[rest] = from[rest];
}

__device__ void copy_changes(const char* from, const char* original, char* to, uint32_t bytes) {
  for (uint32_t i = threadIdx.x; i < bytes; i += kCopyThreads) {
    if (from[i] != original[i]) to[i] = from[i];
  }
}

/// Makes `bytes` of the destination, from `begin` on. Rows are whole words.
template <class Word>
__device__ void copy_box(const Copy& copy, uint32_t begin, uint32_t bytes) {
  const Box& box = copy.box;
  for (uint32_t i = threadIdx.x * sizeof(Word); i < bytes; i += kCopyThreads * sizeof(Word)) {
    const uint32_t at = begin + i;
    const uint32_t column = at % box.to_row;
    const uint32_t row = at / box.to_row % box.to_rows;
    const uint64_t plane = at / box.to_row / box.to_rows;
    const uint64_t source = (plane * box.from_rows + row) * box.from_row + column;
    const bool inside = column < box.from_row && row < box.from_rows && plane < box.from_planes;
    static_cast<Word*>(copy.to)[at / sizeof(Word)] =
        inside ? static_cast<const Word*>(copy.from)[source / sizeof(Word)]
               : static_cast<Word>(box.fill >> at % sizeof(box.fill) * 8);
  }
}

/// The last block keeps the clock, so that no copy waits for it.
template <uint32_t Capacity>
__global__ void __launch_bounds__(kCopyThreads)
    transfer(const IN_PLACE CopyParameters<Capacity> parameters) {
  if (blockIdx.x == gridDim.x - 1) {
    if (threadIdx.x == 0 && parameters.clock) stamp(*parameters.clock, parameters.published);
    return;
  }
  uint32_t low = 0;
  for (uint32_t high = parameters.count; high - low > 1;) {
    const uint32_t middle = (low + high) / 2;
    (parameters.first_block[middle] <= blockIdx.x ? low : high) = middle;
  }
  const Copy& copy = parameters.copies[low];
  if (copy.from == nullptr) {
    if (threadIdx.x == 0) *static_cast<uint64_t*>(copy.to) = copy.value;
    return;
  }
  const uint64_t begin = (blockIdx.x - parameters.first_block[low]) * kCopyBlockBytes;
  const uint64_t left = copy.value - begin;
  const auto bytes = static_cast<uint32_t>(left < kCopyBlockBytes ? left : kCopyBlockBytes);
  const char* from = static_cast<const char*>(copy.from) + begin;
  char* to = static_cast<char*>(copy.to) + begin;
  const auto misalignment = reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to);
  if (copy.box.to_row != 0) {
    const uintptr_t odd = misalignment | copy.box.from_row | copy.box.to_row;
    odd % 8 == 0   ? copy_box<uint64_t>(copy, begin, bytes)
    : odd % 2 == 0 ? copy_box<uint16_t>(copy, begin, bytes)
                   : copy_box<uint8_t>(copy, begin, bytes);
  } else if (copy.original != nullptr) {
    copy_changes(from, static_cast<const char*>(copy.original) + begin, to, bytes);
  } else if (misalignment % 16 == 0) {
    copy_block<uint4>(from, to, bytes);
  } else if (misalignment % 4 == 0) {
    copy_block<uint32_t>(from, to, bytes);
  } else {
    copy_block<char>(from, to, bytes);
  }
}

}  // namespace

const void* copy_kernel(uint32_t capacity) {
  return capacity == kFewCopies ? reinterpret_cast<const void*>(transfer<kFewCopies>)
                                : reinterpret_cast<const void*>(transfer<kManyCopies>);
}

}  // namespace cudagraph_ext::detail
