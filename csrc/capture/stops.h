#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <optional>
#include <span>
#include <vector>

#include "capture.h"

namespace cudagraph_ext::detail {

/// The places where a capture's replays return to the host. A call needs the true value of a read
/// in order to go on, so for that the graph is run as far as it has got, and undone again.
class Stops {
 public:
  /// A capture in progress.
  struct Progress {
    cudaGraph_t graph;
    c10::cuda::CUDAStream stream;
    uint32_t nodes;
    RngStates rng_states;
  };

  Stops(const CaptureSettings& settings, c10::cuda::CUDAStream caller)
      : settings_(settings), caller_(caller) {}

  /// As `Probe::begin_read`. It adds a node, unless the instructions that are `done` make the value
  /// a constant.
  std::string begin_read(const Progress& now, Extent source,
                         std::span<const OutsideStorage> written,
                         std::span<const Instruction> done);
  /// For a read that runs nothing.
  void begin_read() { on_caller_.emplace(caller_); }
  /// As `Probe::feign_read`. A value with no check must stay true.
  bool feign_read(Extent source, const std::string& bytes);
  void end_read();
  void add_call(const Progress& now);

  [[nodiscard]] bool empty() const { return stops_.empty(); }
  /// Gives them to a recording that has its program, and the RNG states of all of it.
  void describe(Recording& recording, std::span<const Read> reads) const;

 private:
  void run(const Progress& now, std::span<const Copy> backups);

  const CaptureSettings& settings_;
  c10::cuda::CUDAStream caller_;
  std::vector<Stop> stops_;
  std::vector<Check> checks_;
  std::vector<RngStates> at_calls_;
  uint32_t reads_ = 0;

  // During a read.
  std::optional<c10::cuda::CUDAStreamGuard> on_caller_;
  std::optional<Pool::Turn> turn_;
  std::vector<Copy> undo_;
};

}  // namespace cudagraph_ext::detail
