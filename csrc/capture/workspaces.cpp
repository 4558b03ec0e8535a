#include "workspaces.h"

#include <algorithm>

#include "../compat/blas.h"
#include "../compat/tensors.h"
#include "../driver/addresses.h"
#include "../driver/edges.h"
#include "../driver/kernel.h"

namespace cudagraph_ext::detail {
namespace {

at::cuda::WorkspaceMapWithMutex& table(size_t index) {
  return index == 0 ? at::cuda::cublas_handle_stream_to_workspace()
                    : at::cuda::cublaslt_handle_stream_to_workspace();
}

auto extract(size_t index, cudaStream_t stream) {
  auto& [map, mutex] = table(index);
  std::vector<decltype(at::cuda::WorkspaceMapWithMutex::map)::node_type> entries;
  const std::lock_guard lock(mutex);
  for (auto next = map.begin(); next != map.end();) {
    const auto entry = next++;
    if (std::get<1>(entry->first) == stream) entries.push_back(map.extract(entry));
  }
  return entries;
}

/// Whether any of the `count` nodes that `stream` captured last may use `block`. Most products are
/// handed a workspace and never tell their kernels of it.
bool is_used(Extent block, cudaStream_t stream, uint32_t count, ParameterSizes& sizes) {
  std::vector<cudaGraphNode_t> last = last_captured(stream);
  for (; count > 0; --count) {
    const auto addresses = last.size() == 1 ? addresses_in(last[0], &sizes) : std::nullopt;
    const auto inside = [&](uintptr_t at) { return block.begin <= at && at <= block.end; };
    if (!addresses || std::ranges::any_of(*addresses, inside)) return true;
    if (count > 1) last = dependencies_of(last[0]);
  }
  return false;
}

void insert(size_t index, auto entry) {
  const std::lock_guard lock(table(index).mutex);
  table(index).map.insert(std::move(entry));
}

}  // namespace

Workspaces::~Workspaces() {
  for (size_t index = 0; index < kTables; ++index) {
    for (cudaStream_t stream : streams_) extract(index, stream);
    for (Entry& entry : set_aside_[index]) insert(index, std::move(entry));
  }
}

Workspaces::Ordering Workspaces::ordering_of(const Instruction& record) const {
  Ordering ordering{};
  for (const Access& access : record.accesses) {
    if (access.use != Use::Read) continue;
    const auto known = by_block_.find(allocations_.find(access.begin).begin);
    if (known == by_block_.end()) continue;
    for (size_t i = 0; i < kMaxSlots; ++i) ordering[i] = std::max(ordering[i], known->second[i]);
  }
  return ordering;
}

// A slot whose last use this product must wait for anyway costs nothing, so a chain needs only
// one. A slot stays on its stream: the graph does not order one stream's work after another's.
std::optional<size_t> Workspaces::choose(const Instruction& record, cudaStream_t stream) {
  const Ordering ordering = ordering_of(record);
  std::optional<size_t> oldest;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i].stream != stream) continue;
    if (slots_[i].last_use <= ordering[i]) return i;
    if (!oldest || slots_[i].last_use < slots_[*oldest].last_use) oldest = i;
  }
  if (slots_.size() == kMaxSlots || (oldest && slots_.size() >= ring_)) return oldest;
  slots_.emplace_back().stream = stream;
  return slots_.size() - 1;
}

void Workspaces::before(const RunningOperator& op, cudaStream_t stream) {
  if (streams_.insert(stream).second) {
    for (size_t index = 0; index < kTables; ++index) {
      std::ranges::move(extract(index, stream), std::back_inserter(set_aside_[index]));
    }
  }
  if (!op.facts.multiplies || lent_ || op.outermost.accesses.empty()) return;
  lent_ = choose(op.outermost, stream);
  if (!lent_) return;
  for (size_t index = 0; index < kTables; ++index) {
    Entry& entry = slots_[*lent_].entries[index];
    // A thread's handle is learnt from its first product, for which torch allocates.
    void* handle = handles_[std::this_thread::get_id()][index];
    if (entry.empty() || handle == nullptr) continue;
    entry.key() = {handle, stream};
    insert(index, std::move(entry));
  }
}

// The allocator would hand the same block to the next product, which would then wait for this one.
// So a block that was used is asked for again, and held until another one is.
void Workspaces::settle_allocated(Instruction& record, cudaStream_t stream) {
  const compat::WorkspaceSizes sizes = compat::workspace_sizes();
  size_t used_bytes = 0;
  std::erase_if(record.accesses, [&](const Access& access) {
    const Extent block{access.begin, access.end};
    if (access.use != Use::Allocate || allocations_.find(block.begin).bytes() > 0 ||
        std::ranges::count(sizes, block.bytes()) == 0) {
      return false;
    }
    const bool used = is_used(block, stream, record.node_count(), parameter_sizes_);
    if (used) used_bytes = block.bytes();
    return !used;
  });
  if (used_bytes > 0 && ring_ > 1) last_used_ = allocate_storage(used_bytes);
}

void Workspaces::after(const RunningOperator& op, cudaStream_t stream) {
  Instruction& record = op.outermost;
  if (!op.is_outermost || record.accesses.empty()) return;
  if (compat::kProductsAllocateWorkspaces && lent_) settle_allocated(record, stream);
  bool used = false;
  for (size_t index = 0; index < kTables; ++index) {
    for (Entry& entry : extract(index, stream)) {
      const Extent block = allocations_.find(address(compat::workspace_address(entry.mapped())));
      if (block.bytes() > 0 && is_used(block, stream, record.node_count(), parameter_sizes_)) {
        record.accesses.push_back({block.begin, block.end, Use::Write});
        used = true;
      }
      handles_[std::this_thread::get_id()][index] = std::get<0>(entry.key());
      if (lent_ && slots_[*lent_].entries[index].empty()) {
        slots_[*lent_].entries[index] = std::move(entry);
      }
    }
  }
  Ordering ordering = ordering_of(record);
  if (const auto slot = std::exchange(lent_, std::nullopt); slot && used) {
    ordering[*slot] = slots_[*slot].last_use = ++uses_;
  }
  for (const Access& access : record.accesses) {
    const uintptr_t block = access.use == Use::Read ? 0 : allocations_.find(access.begin).begin;
    if (block != 0) by_block_[block] = ordering;
  }
}

}  // namespace cudagraph_ext::detail
