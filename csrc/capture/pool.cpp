#include "pool.h"

#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <map>
#include <vector>

#include "../driver/devices.h"
#include "../policy/sizes.h"
#include "../trace/allocations.h"
#include "../trace/read.h"
#include "disposal.h"

namespace cudagraph_ext::detail {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

struct Pools {
  std::mutex mutex;
  std::map<std::pair<c10::DeviceIndex, c10::MempoolId_t>, std::weak_ptr<Pool>> by_handle;
  std::vector<c10::MempoolId_t> idle_handles;
  /// Those of pools that went while a tensor still lay in them.
  std::vector<c10::MempoolId_t> stranded_handles;
};

Pools& pools() {
  static auto* instance = new Pools;
  return *instance;
}

std::shared_ptr<allocator::CUDAAllocator> managed_allocator() {
  static auto* instance = new auto(torch::cuda::CUDAPluggableAllocator::createCustomAllocator(
      [](size_t bytes, int, cudaStream_t) {
        void* memory = nullptr;
        return cudaMallocManaged(&memory, bytes) == cudaSuccess ? memory : nullptr;
      },
      [](void* memory, size_t, int, cudaStream_t) { cudaFree(memory); }));
  return *instance;
}

/// A capture also opens a pool of pinned memory, which cannot be opened again once its count has
/// been zero.
void hold_host_pool(c10::MempoolId_t id) {
  at::HostAllocator& host = *at::getHostAllocator(at::kCUDA);
  host.begin_allocate_to_pool(id, [](c10::Stream) { return false; });
  host.end_allocate_to_pool(id);
}

/// Giving memory back to the device would spoil a capture that is under way.
void dispose_pool(const Pool* pool) { dispose(nullptr, std::shared_ptr<const Pool>(pool)); }

size_t reserved_bytes(c10::MempoolId_t id) {
  size_t bytes = 0;
  for (const auto& segment : allocator::snapshot(id, false).segments) bytes += segment.total_size;
  return bytes;
}

/// Torch gives the memory of a dead pool back only when it is asked to. No capture may be running.
void empty_stranded_pools() {
  const RelaxedThread relaxed;
  std::unique_lock lock(pools().mutex);
  const auto handles = std::exchange(pools().stranded_handles, {});
  lock.unlock();
  for (const c10::MempoolId_t& id : handles) {
    allocator::emptyCache(id);
    const bool empty = reserved_bytes(id) == 0;
    lock.lock();
    (empty ? pools().idle_handles : pools().stranded_handles).push_back(id);
    lock.unlock();
  }
}

/// Torch's numbers for its own streams are zero or odd, and an outside one is known by its address.
bool is_torchs(c10::cuda::CUDAStream stream) { return stream.id() == 0 || stream.id() % 2 != 0; }

}  // namespace

Pool::Pool(c10::DeviceIndex device, c10::MempoolId_t id, bool reusable, bool managed)
    : device_(device), id_(id), reusable_(reusable), managed_(managed) {
  allocator::createOrIncrefPool(device, id, managed ? managed_allocator() : nullptr);
}

std::shared_ptr<Pool> Pool::make(c10::DeviceIndex device, bool managed,
                                 std::optional<c10::MempoolId_t> id) {
  at::globalContext().lazyInitDevice(at::kCUDA);
  const c10::MempoolId_t handle = id ? *id : at::cuda::graph_pool_handle();
  const std::lock_guard lock(pools().mutex);
  std::erase_if(pools().by_handle, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Pool>& known = pools().by_handle[{device, handle}];
  std::shared_ptr<Pool> pool = known.lock();
  if (pool == nullptr) {
    hold_host_pool(handle);
    pool.reset(new Pool(device, handle, false, managed), dispose_pool);
    known = pool;
  }
  return pool;
}

std::shared_ptr<Pool> Pool::make_private(c10::DeviceIndex device, bool managed) {
  empty_stranded_pools();
  const std::lock_guard lock(pools().mutex);
  auto& idle = pools().idle_handles;
  if (idle.empty()) hold_host_pool(idle.emplace_back(at::cuda::graph_pool_handle()));
  const c10::MempoolId_t handle = idle.back();
  idle.pop_back();
  return {new Pool(device, handle, true, managed), dispose_pool};
}

// The count on the host pool is never given back, so a user's handle works again later.
Pool::~Pool() {
  try {
    const RelaxedThread relaxed;
    allocator::releasePool(device_, id_);
    if (reusable_) {
      const std::lock_guard lock(pools().mutex);
      pools().stranded_handles.push_back(id_);
    } else {
      allocator::emptyCache(id_);
    }
    empty_stranded_pools();
  } catch (const std::exception&) {
    cudaGetLastError();  // The context is lost, or the process is exiting.
  }
}

c10::cuda::CUDAStream Pool::stream_for(int priority) {
  if (!stream_ || stream_->priority() != priority || stream_->kept()) {
    const c10::cuda::CUDAGuard guard(device_);
    stream_.emplace(device_, priority);
  }
  return stream();
}

c10::cuda::CUDAStream Pool::stream() const {
  return c10::cuda::getStreamFromExternal(stream_.value().get(), device_);
}

void Pool::keep_stream() {
  if (stream_) stream_->keep();
}

void Pool::measure() { bytes_ = reserved_bytes(id_); }

size_t Pool::grow(size_t segment, size_t limit) {
  measure();
  // Torch's segments for small blocks are all alike, and so are never too small.
  constexpr size_t kSmallSegment = size_t{2} << 20;
  const size_t bytes = spare_segment(bytes_, segment);
  if (segment <= kSmallSegment || bytes > limit) return 0;
  if (bytes > free_device_bytes() / 2) return 0;
  try {
    const Allocations::Unheard unheard;
    allocator::get()->allocate(bytes);
  } catch (const c10::OutOfMemoryError&) {
    return 0;  // The process may be limited to a part of the device.
  }
  return bytes;
}

char* Pool::mailbox() {
  if (!mailbox_)
    mailbox_ = at::getHostAllocator(at::kCUDA)->allocate(Read::kMost * Read::kMostBytes);
  return static_cast<char*>(mailbox_.get());
}

Pool::Turn::Turn(Pool& pool, c10::cuda::CUDAStream stream)
    : pool_(pool), lock_(pool.mutex_), stream_(stream) {
  if (pool.suspended_by_ && pool.suspended_by_ != std::this_thread::get_id()) [[unlikely]] {
    throw PoolRetired();
  }
  if (pool.last_stream_) {
    // A stream that somebody now captures cannot be waited for. Torch's capture begins by waiting
    // for the whole device, so there is no need.
    if (*pool.last_stream_ != stream.stream() && !is_capturing(*pool.last_stream_)) {
      wait_for(stream, *pool.last_stream_);
    }
  } else if (pool.last_event_) {
    check(cudaStreamWaitEvent(stream, pool.last_event_.get()), "order two streams");
  }
  if (!is_torchs(stream) && !pool.last_event_) pool.last_event_ = make_event();
}

Pool::Turn::~Turn() {
  if (is_torchs(stream_)) {
    pool_.last_stream_ = stream_.stream();
    return;
  }
  pool_.last_stream_.reset();
  if (cudaEventRecord(pool_.last_event_.get(), stream_) != cudaSuccess) cudaGetLastError();
}

void Pool::wait() noexcept {
  std::unique_lock lock(mutex_);
  const auto stream = last_stream_;
  cudaEvent_t event = last_event_.get();
  lock.unlock();
  if (stream ? is_capturing(*stream) : event == nullptr) return;
  int current = 0;
  const bool done =
      cudaGetDevice(&current) == cudaSuccess &&
      (current == device_ || cudaSetDevice(device_) == cudaSuccess) &&
      (stream ? cudaStreamSynchronize(*stream) : cudaEventSynchronize(event)) == cudaSuccess;
  if (current != device_) cudaSetDevice(current);
  if (!done) cudaGetLastError();
}

void Pool::suspend() {
  const std::lock_guard lock(mutex_);
  suspended_by_ = std::this_thread::get_id();
}

void Pool::resume() {
  const std::lock_guard lock(mutex_);
  if (!retired_) suspended_by_.reset();
}

bool Pool::suspended() {
  const std::lock_guard lock(mutex_);
  return suspended_by_.has_value();
}

void Pool::retire() {
  retired_ = true;
  suspend();
}

}  // namespace cudagraph_ext::detail
