#include "executable.h"

#include <c10/util/SmallVector.h>

#include "../capture/disposal.h"
#include "../driver/error.h"

namespace cudagraph_ext::detail {

void Executable::Disposer::operator()(Executable* executable) const noexcept {
  dispose(executable->pool_, std::shared_ptr<const Executable>(executable));
}

Executable::Executable(std::shared_ptr<Lowered> lowered, std::shared_ptr<Pool> pool)
    : pool_(std::move(pool)), first_(std::move(lowered)), latest_(first_) {
  for (const Stage& stage : first_->stages) {
    execs_.push_back(instantiate_graph(stage.graph, first_->instantiation_flags));
  }
}

Executable::Pointer Executable::make(std::shared_ptr<Lowered> lowered, std::shared_ptr<Pool> pool,
                                     const std::vector<bool>& enabled) {
  std::unique_ptr<Executable> executable(new Executable(std::move(lowered), std::move(pool)));
  executable->enabled_.assign(enabled.size(), true);
  executable->switch_to(enabled);
  return Pointer(executable.release());
}

bool Executable::try_update(const std::shared_ptr<Lowered>& lowered, std::shared_ptr<Pool> pool,
                            const std::vector<bool>& enabled) {
  if (!are_interchangeable(*latest_, *lowered)) return false;
  cudaGraphExecUpdateResultInfo result{};
  if (cudaGraphExecUpdate(raw(0), lowered->stages[0].graph, &result) != cudaSuccess) {
    cudaGetLastError();
    return false;
  }
  pool_ = std::move(pool);
  latest_ = lowered;
  first_->stages[0].head.value().forget();
  first_->stages[0].tail.value().forget();
  switch_to(enabled);
  return true;
}

void Executable::launch(size_t stage, std::span<const Copy> head, std::span<const Copy> tail,
                        cudaStream_t stream) {
  Stage& launched = first_->stages[stage];
  if (launched.head) launched.head->point(raw(stage), head);
  if (launched.tail) launched.tail->point(raw(stage), tail);
  check(cudaGraphLaunch(raw(stage), stream), "launch it");
}

void Executable::switch_node(uint32_t node, bool enabled) {
  if (enabled_[node] == enabled || !is_switchable(first_->types[node])) return;
  check(cudaGraphNodeSetEnabled(raw(first_->stage_of(node)), first_->nodes[node], enabled ? 1 : 0),
        "toggle a node");
  enabled_[node] = enabled;
}

void Executable::switch_to(const std::vector<bool>& enabled) {
  for (uint32_t node = 0; node < enabled.size(); ++node) switch_node(node, enabled[node]);
}

void Executable::set_enabled(std::span<const uint32_t> nodes, bool enabled) {
  c10::SmallVector<uint32_t, 16> changed;
  try {
    for (const uint32_t node : nodes) {
      if (enabled_[node] != enabled) changed.push_back(node);
      switch_node(node, enabled);
    }
  } catch (const GraphError&) {
    for (const uint32_t node : changed) switch_node(node, !enabled);
    throw;
  }
}

bool Executable::enabled(uint32_t node) const {
  unsigned enabled = 1;
  if (is_switchable(first_->types[node])) {
    check(cudaGraphNodeGetEnabled(raw(first_->stage_of(node)), first_->nodes[node], &enabled),
          "read a node's state");
  }
  return enabled != 0;
}

uint64_t Executable::flags() const {
  unsigned long long flags = 0;  // NOLINT(google-runtime-int): CUDA's type
  check(cudaGraphExecGetFlags(raw(0), &flags), "read the executable's flags");
  // The driver honours this flag, but leaves it out of its answer.
  return flags | (first_->instantiation_flags & cudaGraphInstantiateFlagUseNodePriority);
}

}  // namespace cudagraph_ext::detail
