#include <c10/cuda/CUDAGuard.h>

#include <thread>

#include "../capture/capture.h"
#include "graph_state.h"
#include "options.h"
#include "registry.h"
#include "wrapper_rules.h"

namespace cudagraph_ext::detail {
namespace {

std::vector<Copy> head_copies(std::span<const Copy> gather, const Recording& recording) {
  std::vector<Copy> copies(gather.begin(), gather.end());
  append_placeholders(recording.rng_states, copies);
  return copies;
}

void require_capture_allowed() {
  const BackendOptions& options = current_options();
  if (!options.enable_cuda_graphs || !options.enable_stream_capture) {
    throw CaptureError(
        std::string("cannot capture while the option ") +
        (options.enable_cuda_graphs ? "enable_stream_capture" : "enable_cuda_graphs") +
        " is off. Turn it on with configure().");
  }
  require_gpu("a capture");
}

void require_capturable(c10::cuda::CUDAStream stream, c10::DeviceIndex device) {
  if (stream.device_index() != device) {
    throw std::invalid_argument("the stream is on " + stream.device().str() +
                                ", and the graph on cuda:" + std::to_string(device));
  }
  if (stream.stream() == nullptr || stream.stream() == cudaStreamLegacy) {
    throw std::invalid_argument(
        "CUDA cannot capture on the default stream. Pass another stream, or none.");
  }
}

}  // namespace

/// A capture by hand, between its begin and its end.
struct OpenCapture {
  std::shared_ptr<Graph> graph;
  CaptureMode mode = CaptureMode::THREAD_LOCAL;
  std::thread::id thread = std::this_thread::get_id();
  std::unique_ptr<Monitor> monitor;
  std::optional<Capture> capture;
};

GraphState::GraphState(std::string name, const GraphOptions& options)
    : name_(std::move(name)), device_(options.device.value()), given_pool_(options.pool) {
  statistics_.name = name_;
  statistics_.capture_mode = options.capture_mode;
  statistics_.created_at = std::chrono::system_clock::now();
}

GraphState::~GraphState() = default;

std::shared_ptr<Pool> GraphState::pool_for_capture() {
  {
    const std::lock_guard lock(mutex_);
    // A clone of the old capture would write over what a new one in its pool leaves alive.
    if (catalog_ && catalog_.use_count() == 1 &&
        catalog_->pool()->managed() == current_options().enable_unified_memory) {
      return catalog_->pool();
    }
  }
  return Pool::make(device_, current_options().enable_unified_memory, given_pool_);
}

void GraphState::begin_capture(std::shared_ptr<Graph> self,
                               std::optional<c10::cuda::CUDAStream> stream,
                               std::optional<CaptureMode> mode) {
  try {
    if (of_wrapper_) throw CaptureError("it comes from a wrapper, which captures it by itself");
    require_capture_allowed();
    if (stream) require_capturable(*stream, device_);
    CaptureTurn turn = CaptureTurn::take();
    auto open = std::make_unique<OpenCapture>();
    open->graph = std::move(self);
    open->mode = mode ? *mode : statistics().capture_mode;
    CaptureSettings settings;
    settings.pool = pool_for_capture();
    settings.mode = open->mode;
    settings.stream = stream;
    settings.stream_priority = current_options().default_stream_priority;
    if (monitor_factory()) open->monitor = monitor_factory()();
    open->capture.emplace(std::move(turn), std::move(settings), open->monitor.get());
    const std::lock_guard lock(mutex_);
    open_ = std::move(open);
  } catch (...) {
    rethrow(Errors::Counted);
  }
}

std::unique_ptr<OpenCapture> GraphState::take_open_capture() {
  const std::lock_guard lock(mutex_);
  return open_ && open_->thread == std::this_thread::get_id() ? std::move(open_) : nullptr;
}

void GraphState::abandon_capture() noexcept {
  const std::unique_ptr<OpenCapture> open = take_open_capture();
  if (open) ++error_count_;
}

void GraphState::end_capture(std::shared_ptr<StaticTensors> static_tensors) {
  try {
    std::unique_ptr<OpenCapture> open = take_open_capture();
    if (!open) throw CaptureError("cannot end a capture that this thread has not begun");
    const CaptureMode mode = open->mode;
    auto recording = std::make_shared<const Recording>(open->capture->finish());
    open.reset();
    install(std::make_shared<const Catalog>(std::move(recording)), mode, std::move(static_tensors));
  } catch (...) {
    rethrow(Errors::Counted);
  }
}

void GraphState::install(std::shared_ptr<const Catalog> catalog, CaptureMode mode,
                         std::shared_ptr<StaticTensors> static_tensors) {
  const c10::cuda::CUDAGuard guard(device_);
  Executable::Pointer executable;
  const std::lock_guard lock(mutex_);
  ToggleMask toggles = carry_over(toggles_, recipe_.attributes, *catalog);
  Recipe recipe = recipe_;
  recipe.head = head_copies({}, catalog->recording());
  recipe.overlapped = overlap_wanted_ && catalog->overlap() != nullptr;
  const auto wiring =
      std::make_shared<Wiring>(*catalog, recipe, clocks_.empty() ? new_clock() : clocks_.back());

  if (current_ && current_->try_update(wiring, catalog->pool(), toggles.enabled())) {
    ++statistics_.update_count;
  } else {
    executable = Executable::make(wiring, catalog->pool(), toggles.enabled());
    ++statistics_.instantiation_count;
    current_.swap(executable);
  }
  if (recipe.overlapped && !recipe_.overlapped) ++statistics_.optimization_count;
  statistics_.capture_mode = mode;
  catalog_.swap(catalog);
  static_tensors_.swap(static_tensors);
  recipe_ = std::move(recipe);
  toggles_ = std::move(toggles);
  captured_ = true;
}

void GraphState::adopt(std::shared_ptr<const Recording> recording, std::span<const Copy> gather,
                       std::span<const Copy> scatter, bool optimize,
                       const std::shared_ptr<WrapperRules>& rules) {
  try {
    const c10::cuda::CUDAGuard guard(device_);
    of_wrapper_ = true;
    rules_ = rules;
    std::vector<AttributeRule> attributes = rules->attributes();
    adopted_ = std::make_shared<const Catalog>(std::move(recording));
    const std::lock_guard lock(mutex_);
    catalog_ = adopted_;
    toggles_ = ToggleMask(catalog_->size(), catalog_->operators(), catalog_->results());
    recipe_.head = head_copies(gather, catalog_->recording());
    recipe_.tail.assign(scatter.begin(), scatter.end());
    recipe_.attributes = std::move(attributes);
    for (const AttributeRule& rule : recipe_.attributes) {
      if (rule.value.attribute() != AttributeKind::PRIORITY) continue;
      check_priority("a priority", rule.value.int_value(), device_);
    }

    const bool overlaps = optimize && catalog_->overlap() != nullptr;
    if (overlaps && !overlap_scrambled()) {
      rival_ = instantiate(std::make_shared<Wiring>(*catalog_, recipe_, new_clock()));
    }
    recipe_.overlapped = overlaps;
    current_ = instantiate(std::make_shared<Wiring>(*catalog_, recipe_, new_clock()));
    statistics_.optimization_count = overlaps ? 1 : 0;
    captured_ = true;
  } catch (...) {
    rethrow(Errors::Counted);
  }
}

void GraphState::copy_from(GraphState& original) {
  try {
    Retired retired;
    const std::scoped_lock lock(mutex_, original.mutex_);
    original.require_captured();
    const c10::cuda::CUDAGuard guard(device_);
    original.settle(retired);
    of_wrapper_ = original.of_wrapper_.load();
    catalog_ = original.catalog_;
    static_tensors_ = original.static_tensors_;
    recipe_ = original.recipe_;
    overlap_wanted_ = original.overlap_wanted_;
    toggles_ = original.toggles_;
    current_ = instantiate(std::make_shared<Wiring>(*catalog_, recipe_, new_clock()));
    statistics_.capture_mode = original.statistics_.capture_mode;
    statistics_.cloned_from = original.name_;
    captured_ = true;
  } catch (...) {
    original.rethrow(Errors::Counted);
  }
}

std::shared_ptr<Graph> Engine::adopt(std::string name, std::shared_ptr<const Recording> recording,
                                     std::span<const Copy> gather, std::span<const Copy> scatter,
                                     bool optimize, const std::shared_ptr<WrapperRules>& rules) {
  auto graph =
      Registry::add(name.empty() ? "graph" : std::move(name), Registry::Naming::Unique,
                    {.device = recording->pool->device(), .capture_mode = recording->mode});
  state(*graph).adopt(std::move(recording), gather, scatter, optimize, rules);
  return graph;
}

}  // namespace cudagraph_ext::detail
