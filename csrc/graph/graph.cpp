#include "graph.h"

#include <atomic>

#include "../capture/pool.h"
#include "../capture/recording.h"
#include "../ir/printable.h"
#include "../trace/tracer.h"
#include "manual_capture.h"
#include "registry.h"
#include "wrapper_rules.h"

namespace cudagraph_ext {

using detail::Catalog;
using detail::Executable;
using detail::ManualCapture;
using detail::Registry;

namespace {

/// A wrapped call that does this to a graph must do it every time, so it cannot be replayed.
void object_if_traced(const Graph& graph) {
  if (detail::Tracer* tracer = detail::Tracer::current()) {
    tracer->object(detail::because("replays or changes the graph '" + graph.name() + "'",
                                   "Do that outside the wrapped call."));
  }
}

double milliseconds(uint64_t nanoseconds) { return static_cast<double>(nanoseconds) / 1e6; }

}  // namespace

Graph::Graph(std::shared_ptr<detail::Launcher> launcher, const std::optional<GraphOptions>& options)
    : launcher_(launcher.get()),
      editor_(std::make_shared<detail::Editor>(std::move(launcher))),
      manual_(options ? std::make_unique<ManualCapture>(*editor_, *options) : nullptr) {}

Graph::~Graph() { Registry::prune(name()); }

std::shared_ptr<Graph> Graph::make(std::optional<std::string> name, const GraphOptions& options) {
  if (!name) {
    static std::atomic<uint64_t> count = 0;
    return Registry::add("graph_" + std::to_string(++count), Registry::Naming::Unique, options);
  }
  std::shared_ptr<Graph> owned = Registry::find_owned(*name);
  if (!owned) return Registry::add(std::move(*name), Registry::Naming::Exact, options);
  if (options.pool || (options.device && *options.device != owned->device().index()) ||
      (options.capture_mode != GraphOptions().capture_mode &&
       options.capture_mode != owned->statistics().capture_mode)) {
    throw std::invalid_argument("torch.ops has made graph " + detail::in_quotes(*name) +
                                " with other options. Give its name alone, or another name.");
  }
  return owned;
}

void Graph::capture(const std::function<void()>& block,
                    std::optional<c10::cuda::CUDAStream> stream) {
  capture_begin(stream);
  try {
    block();
  } catch (...) {
    capture_abandon();
    throw;
  }
  capture_end();
}

void Graph::capture_begin(std::optional<c10::cuda::CUDAStream> stream) {
  ManualCapture::of(*this).begin(shared_from_this(), stream, std::nullopt);
}

void Graph::capture_end() {
  const auto alive = shared_from_this();
  ManualCapture::of(*this).end(nullptr);
}

void Graph::capture_abandon() noexcept {
  if (manual_) manual_->abandon();
}

void Graph::replay() {
  object_if_traced(*this);
  if (manual_) return manual_->replay();
  launcher_->count_error();
  throw GraphError("graph " + detail::in_quotes(name()) +
                   ": it comes from a wrapper, and runs only on the tensors of a call to that");
}

NodeSelection Graph::nodes(NodeFilter filter) {
  NodeSelection selection(shared_from_this(), detail::Selector::make(std::move(filter)));
  // Resolved now, so that a graph without a capture fails here and not at the first use.
  static_cast<void>(selection.size());
  return selection;
}

void Graph::set_enabled(const std::shared_ptr<const detail::Selector>& selector, bool enabled,
                        bool force) {
  if (const auto rules = rules_.lock()) {
    rules->set_enabled(selector, enabled, force, editor_.get());
    return;
  }
  object_if_traced(*this);
  editor_->set_enabled(selector, enabled, force);
}

size_t Graph::set_attribute(const detail::AttributeRule& rule) {
  if (const auto rules = rules_.lock()) return rules->set_attribute(rule, editor_.get());
  object_if_traced(*this);
  return editor_->set_attribute(rule);
}

bool Graph::optimize(bool fuse) { return editor_->optimize(fuse); }

std::shared_ptr<Graph> Graph::clone(std::optional<std::string> name) {
  return Registry::add_clone(name.value_or(this->name() + "_clone"),
                             name ? Registry::Naming::Exact : Registry::Naming::Unique, *this);
}

GraphStatistics Graph::statistics() const {
  const detail::LaunchCounts counts = launcher_->counts();
  GraphStatistics statistics;
  statistics.name = name();
  statistics.capture_mode = manual_ ? manual_->mode() : CaptureMode::RELAXED;
  statistics.created_at = created_at_;
  statistics.cloned_from = cloned_from_;
  statistics.execution_count = counts.launches;
  statistics.instantiation_count = counts.instantiations;
  statistics.update_count = counts.updates;
  statistics.optimization_count = counts.optimizations;
  statistics.error_count = counts.errors;
  statistics.total_execution_time_ms = milliseconds(counts.total_nanoseconds);
  statistics.last_execution_time_ms = milliseconds(counts.last_nanoseconds);
  statistics.last_executed_at = counts.last_launched_at;
  statistics.node_count = counts.nodes;
  statistics.launched_node_count = counts.launched_nodes;
  statistics.edge_count = counts.edges;
  statistics.memory_bytes = counts.bytes;
  return statistics;
}

void Graph::debug_dot_print(const std::filesystem::path& path, const DebugPrintOptions& options) {
  const unsigned flags = options.flags();
  editor_->read([&](const Catalog&) {
    const auto captured = launcher_->captured();
    launcher_->inspect([&](const Executable& it) {
      const auto& stages = it.lowered().stages;
      const auto lock = captured->lock();
      detail::print_dot(stages.size() == 1 ? stages[0].graph : captured->recording().graph,
                        path.string(), flags);
    });
  });
}

void Graph::reset() {
  const auto alive = shared_from_this();
  capture_abandon();
  editor_->reset();
}

const std::string& Graph::name() const { return launcher_->name(); }
c10::Device Graph::device() const { return {c10::kCUDA, launcher_->device()}; }
bool Graph::captured() const { return launcher_->loaded(); }

c10::MempoolId_t Graph::pool() const {
  const auto given = manual_ ? manual_->given_pool() : std::nullopt;
  return given && !captured() ? *given : editor_->catalog()->graph().pool()->id();
}

cudaGraph_t Graph::raw_cuda_graph() {
  return editor_->read([&](const Catalog&) {
    launcher_->settle(detail::Launcher::Fusion::Drop);
    return launcher_->inspect([](const Executable& it) { return it.lowered().only_stage().graph; });
  });
}

cudaGraphExec_t Graph::raw_cuda_graph_exec() {
  return editor_->read([&](const Catalog&) {
    launcher_->settle(detail::Launcher::Fusion::Drop);
    return launcher_->inspect(
        [](const Executable& it) { return it.raw(it.lowered().only_stage().step); });
  });
}

std::shared_ptr<const Catalog> detail::catalog_of(const Graph& graph) {
  return graph.editor_->catalog();
}

const detail::Launcher& detail::launcher_of(const Graph& graph) { return *graph.launcher_; }

}  // namespace cudagraph_ext
