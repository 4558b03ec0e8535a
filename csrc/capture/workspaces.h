#pragma once

#include <ATen/cuda/CUDAContextLight.h>

#include <array>
#include <map>
#include <optional>
#include <set>
#include <thread>
#include <unordered_map>
#include <vector>

#include "../driver/addresses.h"
#include "../trace/tracer.h"

namespace cudagraph_ext::detail {

/// Keeps a capture's cuBLAS workspaces in its own pool. Torch has one for each handle and stream,
/// which `torch.compile` frees at will and which would chain all matrix products. Here torch's
/// tables hold one only for the length of an operator, taken from a small ring. Where
/// products allocate their own, they are made to take turns with two blocks.
class Workspaces {
 public:
  /// Few products use a workspace at all, and more than two slots were measured to gain nothing.
  static constexpr size_t kRing = 2;

  Workspaces(size_t ring, const Allocations& allocations)
      : ring_(ring), allocations_(allocations) {}
  /// Frees the ring and puts back what the tables held before.
  ~Workspaces();
  Workspaces(const Workspaces&) = delete;
  Workspaces& operator=(const Workspaces&) = delete;

  void before(const RunningOperator& op, cudaStream_t stream);
  void after(const RunningOperator& op, cudaStream_t stream);

 private:
  using Entry = decltype(at::cuda::WorkspaceMapWithMutex::map)::node_type;
  static constexpr size_t kMaxSlots = 4;  ///< With those of the user's streams.
  static constexpr size_t kTables = 2;    ///< cuBLAS's and cuBLASLt's.
  /// For each slot, the last of its uses that a piece of work is known to come after.
  using Ordering = std::array<uint32_t, kMaxSlots>;

  struct Slot {
    std::array<Entry, kTables> entries;
    uint32_t last_use = 0;
    cudaStream_t stream = nullptr;
  };

  [[nodiscard]] Ordering ordering_of(const Instruction& record) const;
  [[nodiscard]] std::optional<size_t> choose(const Instruction& record, cudaStream_t stream);
  void settle_allocated(Instruction& record, cudaStream_t stream);

  size_t ring_;
  const Allocations& allocations_;
  ParameterSizes parameter_sizes_;
  std::vector<Slot> slots_;
  std::optional<size_t> lent_;
  c10::Storage last_used_;
  uint32_t uses_ = 0;
  std::unordered_map<uintptr_t, Ordering> by_block_;
  std::map<std::thread::id, std::array<void*, kTables>> handles_;
  std::set<cudaStream_t> streams_;
  std::array<std::vector<Entry>, kTables> set_aside_;
};

}  // namespace cudagraph_ext::detail
