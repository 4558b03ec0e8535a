#include "graph.h"

#include <atomic>

#include "graph_state.h"
#include "registry.h"
#include "spelling.h"

namespace cudagraph_ext {

using detail::Registry;

Graph::Graph(std::unique_ptr<detail::GraphState> state) : state_(std::move(state)) {}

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
  state_->begin_capture(shared_from_this(), stream, std::nullopt);
}

void Graph::capture_end() {
  const auto alive = shared_from_this();
  state_->end_capture(nullptr);
}

void Graph::capture_abandon() noexcept { state_->abandon_capture(); }

void Graph::replay() { state_->replay(); }

NodeSelection Graph::nodes(NodeFilter filter) {
  NodeSelection selection(shared_from_this(), detail::Selector::make(std::move(filter)));
  // Resolved now, so that a graph without a capture fails here and not at the first use.
  static_cast<void>(selection.size());
  return selection;
}

bool Graph::optimize() { return state_->optimize(); }

std::shared_ptr<Graph> Graph::clone(std::optional<std::string> name) {
  auto copy = Registry::add(name.value_or(this->name() + "_clone"),
                            name ? Registry::Naming::Exact : Registry::Naming::Unique,
                            state_->options_for_clone());
  copy->state_->copy_from(*state_);
  return copy;
}

GraphStatistics Graph::statistics() const { return state_->statistics(); }

void Graph::debug_dot_print(const std::filesystem::path& path, const DebugPrintOptions& options) {
  state_->print_dot(path.string(), options.flags());
}

void Graph::reset() {
  const auto alive = shared_from_this();
  state_->reset();
}

const std::string& Graph::name() const { return state_->name(); }
c10::Device Graph::device() const { return {c10::kCUDA, state_->device()}; }
bool Graph::captured() const { return state_->captured(); }
c10::MempoolId_t Graph::pool() const { return state_->pool_id(); }
cudaGraph_t Graph::raw_cuda_graph() { return state_->raw().first; }
cudaGraphExec_t Graph::raw_cuda_graph_exec() { return state_->raw().second; }

namespace detail {

const Recording& Engine::recording(const Graph& graph) {
  return graph.state_->adopted().recording();
}
size_t Engine::size(const Graph& graph) { return graph.state_->adopted().size(); }

}  // namespace detail
}  // namespace cudagraph_ext
