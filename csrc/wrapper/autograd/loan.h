#pragma once

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

namespace cudagraph_ext::detail {

/// Thrown instead of a launch that might overwrite a gradient which is still in use.
struct StillOnLoan {};

/// The blocks of graph memory that a caller gets as gradients. Those are as large as the model and
/// are usually dropped before the next call, so a copy would be wasted. A launch may overwrite them
/// only where torch's allocator would hand them out again: once they are dropped, and on the stream
/// that they were used on.
class Loan {
 public:
  Loan() = default;
  ~Loan();
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

  /// Returns the block's index.
  size_t add(c10::Storage storage);
  [[nodiscard]] const c10::Storage& block(size_t index) const { return blocks_[index].storage; }

  /// The next `is_over` overlooks one more tensor in this block.
  void excuse(size_t index) { ++blocks_[index].excused; }
  /// Whether a launch on `stream` may overwrite the blocks.
  [[nodiscard]] bool is_over(c10::Stream stream);
  void begin(c10::Stream stream) { stream_ = stream; }
  /// They are used on another stream as well, so that nobody can tell when the loan is over.
  void lose_track() { lost_ = true; }

  std::mutex mutex;  ///< Held from `is_over` until the caller has the new gradients.

 private:
  struct Block {
    c10::Storage storage;
    const void* context = nullptr;  ///< It changes if the block is freed or shared with a process.
    size_t excused = 0;
  };

  std::vector<Block> blocks_;
  std::optional<c10::Stream> stream_;
  std::atomic<bool> lost_ = false;
};

}  // namespace cudagraph_ext::detail
