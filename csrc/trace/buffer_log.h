#pragma once

#include <c10/core/Storage.h>

#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "../compat/extent.h"
#include "../ir/program.h"

namespace cudagraph_ext::detail {

/// Numbers a capture's buffers, and finds out between which instructions each exists. Threads may
/// share it.
class BufferLog {
 public:
  void allocated(Extent block);
  void freed(uintptr_t address);

  /// The number of the buffer that a storage is.
  [[nodiscard]] uint32_t number_of(const c10::Storage& storage);

  /// How much had been allocated and freed at some moment.
  struct Moment {
    size_t buffers = 0;
    size_t freed = 0;
  };
  [[nodiscard]] Moment now();

  /// Dates what happened before `moment` and has no date yet, as happening during the instructions
  /// [first, end). That range is empty for what happened between two of them.
  void date(Moment moment, uint32_t first, uint32_t end);

  /// Ends the log. What has not been freed by now is live out.
  [[nodiscard]] std::vector<Buffer> finish(uint32_t instruction_count);

 private:
  std::mutex mutex_;
  std::vector<Buffer> buffers_;
  std::unordered_map<uintptr_t, uint32_t> live_;  ///< By their addresses.
  std::map<std::pair<uintptr_t, size_t>, uint32_t> others_;
  std::vector<uint32_t> freed_;
  Moment dated_;
};

}  // namespace cudagraph_ext::detail
