#pragma once

#include <c10/core/Allocator.h>
#include <c10/cuda/CUDAStream.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "../driver/error.h"
#include "../driver/handle.h"
#include "../driver/streams.h"

namespace cudagraph_ext::detail {

/// Thrown instead of launching into a pool that is retired, or suspended by another thread.
struct PoolRetired : GraphError {
  PoolRetired() : GraphError("the graph's memory now holds a tensor that is in use") {}
};

/// Graph memory, and the stream on which it is captured into: the allocator reuses a block only on
/// the stream that first took it. Launches that use one pool take turns.
class Pool {
 public:
  /// A new pool, of `managed` memory or not, or the one that a torch pool handle names.
  static std::shared_ptr<Pool> make(c10::DeviceIndex device, bool managed,
                                    std::optional<c10::MempoolId_t> id);
  /// A new pool whose handle nobody keeps, so that a later one may have it again. Torch keeps
  /// tens of kilobytes for each handle that it has ever seen. Hold the capture turn.
  static std::shared_ptr<Pool> make_private(c10::DeviceIndex device, bool managed);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  [[nodiscard]] c10::MempoolId_t id() const { return id_; }
  [[nodiscard]] c10::DeviceIndex device() const { return device_; }
  [[nodiscard]] bool managed() const { return managed_; }
  /// The private stream for a capture at this priority.
  [[nodiscard]] c10::cuda::CUDAStream stream_for(int priority);
  /// The one that the latest capture was given.
  [[nodiscard]] c10::cuda::CUDAStream stream() const;
  /// Keeps the stream from other pools, because a tape that outlives this one will run on it.
  /// The next capture gets another.
  void keep_stream();

  /// The bytes reserved as of the last capture.
  [[nodiscard]] size_t bytes() const { return bytes_; }
  void measure();
  /// In a capture, once torch has added a segment of this size: adds a spare one, of at most
  /// `limit` bytes, and returns its size. See `spare_segment`.
  size_t grow(size_t segment, size_t limit);

  /// Pinned memory, for the values that graphs hand to the host. Use it only in a turn.
  [[nodiscard]] char* mailbox();

  /// The right to use the pool's memory on one stream, which ends with it.
  class Turn {
   public:
    Turn(Pool& pool, c10::cuda::CUDAStream stream);
    ~Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

   private:
    Pool& pool_;
    std::lock_guard<std::mutex> lock_;
    c10::cuda::CUDAStream stream_;
  };

  /// `stream` first waits for the last turn, if that was on another. Hold the result from setting
  /// parameters through the launch.
  Turn take_turn(c10::cuda::CUDAStream stream) { return {*this, stream}; }
  /// Blocks until the last launch has finished.
  void wait() noexcept;

  /// Says that a call has tensors in the pool. Only this thread, which finishes that call, may take
  /// a turn until `resume`.
  void suspend();
  void resume();
  /// Suspends it for good, as the tensors have escaped.
  void retire();
  [[nodiscard]] bool retired() const { return retired_; }
  [[nodiscard]] bool suspended();

 private:
  Pool(c10::DeviceIndex device, c10::MempoolId_t id, bool reusable, bool managed);

  c10::DeviceIndex device_;
  c10::MempoolId_t id_;
  bool reusable_;
  bool managed_;
  std::optional<BorrowedStream> stream_;
  std::atomic<size_t> bytes_ = 0;
  std::atomic<bool> retired_ = false;
  std::mutex mutex_;
  std::optional<std::thread::id> suspended_by_;
  /// Torch's own streams live for ever. Any other may be destroyed as soon as its turn is over, so
  /// an event stands for it.
  std::optional<cudaStream_t> last_stream_;
  EventHandle last_event_;
  c10::DataPtr mailbox_;
};

}  // namespace cudagraph_ext::detail
