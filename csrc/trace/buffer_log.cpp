#include "buffer_log.h"

#include <utility>

namespace cudagraph_ext::detail {

void BufferLog::allocated(Extent block) {
  const std::lock_guard lock(mutex_);
  live_[block.begin] = buffers_.size();
  buffers_.push_back({.address = block.begin, .bytes = block.bytes()});
}

void BufferLog::freed(uintptr_t address) {
  const std::lock_guard lock(mutex_);
  if (const auto entry = live_.extract(address)) freed_.push_back(entry.mapped());
}

uint32_t BufferLog::number_of(const c10::Storage& storage) {
  const uintptr_t begin = address(storage_data(storage));
  const std::lock_guard lock(mutex_);
  if (const auto own = live_.find(begin); own != live_.end()) return own->second;
  const auto [entry, is_new] = others_.try_emplace({begin, storage.nbytes()}, buffers_.size());
  if (is_new) {
    const bool on_gpu = storage.device_type() == c10::kCUDA;
    buffers_.push_back({.origin = on_gpu ? Buffer::Origin::Outside : Buffer::Origin::Host,
                        .address = begin,
                        .bytes = storage.nbytes(),
                        .live_out = true});
  }
  return entry->second;
}

BufferLog::Moment BufferLog::now() {
  const std::lock_guard lock(mutex_);
  return {buffers_.size(), freed_.size()};
}

void BufferLog::date(Moment moment, uint32_t first, uint32_t end) {
  const std::lock_guard lock(mutex_);
  for (; dated_.buffers < moment.buffers; ++dated_.buffers) {
    Buffer& buffer = buffers_[dated_.buffers];
    if (buffer.origin == Buffer::Origin::Allocated) buffer.birth = first;
  }
  for (; dated_.freed < moment.freed; ++dated_.freed) buffers_[freed_[dated_.freed]].death = end;
}

std::vector<Buffer> BufferLog::finish(uint32_t instruction_count) {
  date(now(), instruction_count, instruction_count);
  const std::lock_guard lock(mutex_);
  for (const auto& [_, number] : std::exchange(live_, {})) {
    buffers_[number].death = instruction_count;
    buffers_[number].live_out = true;
  }
  return buffers_;
}

}  // namespace cudagraph_ext::detail
