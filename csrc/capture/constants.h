#pragma once

#include <c10/core/Storage.h>
#include <c10/cuda/CUDAGuard.h>

#include <memory>
#include <optional>
#include <vector>

#include "../driver/streams.h"
#include "../trace/tracer.h"

namespace cudagraph_ext::detail {

/// Lets a capture hold the upload of a constant. Torch waits for an upload, which a capturing
/// stream cannot do, so the operator runs at once on another stream and into a block of its own.
/// The graph gets a copy from that block to the operator's target.
class Constants {
 public:
  explicit Constants(Allocations& allocations) : allocations_(allocations) {}

  void before(const RunningOperator& op);
  void after(const RunningOperator& op);

  [[nodiscard]] bool uploading() const { return detour_.has_value(); }
  /// They must outlive the graph's launches.
  [[nodiscard]] std::shared_ptr<const void> blocks() const { return blocks_; }

 private:
  /// While it lives, the side stream is current and the target's elements lie in `block`.
  struct Detour {
    Detour(const RunningOperator& op, c10::cuda::CUDAStream side);
    ~Detour();
    Detour(const Detour&) = delete;
    Detour& operator=(const Detour&) = delete;

    const at::RecordFunction* event;
    c10::cuda::CUDAStreamGuard stream;
    c10::Storage target;
    Extent extent;
    c10::Storage block;
    at::DataPtr own_data;
  };

  Allocations& allocations_;
  std::optional<BorrowedStream> side_;
  std::optional<Detour> detour_;
  std::shared_ptr<std::vector<c10::Storage>> blocks_ =
      std::make_shared<std::vector<c10::Storage>>();
};

}  // namespace cudagraph_ext::detail
