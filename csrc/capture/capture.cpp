#include "capture.h"

#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <tuple>

#include "../driver/addresses.h"
#include "../driver/handle.h"
#include "../driver/kernel.h"
#include "../trace/tracing.h"
#include "constants.h"
#include "delayed_free.h"
#include "disposal.h"
#include "leaf_streams.h"
#include "node_log.h"
#include "random/attention_seeds.h"
#include "random/capture_generators.h"
#include "scratch.h"
#include "stops.h"
#include "workspaces.h"

namespace cudagraph_ext::detail {

class Capture::State : public Probe {
 public:
  enum class Phase : uint8_t { Starting, Recording, Spoiled, Finished, Left };

  State(CaptureTurn turn, CaptureSettings settings)
      : turn_(std::move(turn)),
        settings_(std::move(settings)),
        device_guard_(settings_.pool->device()),
        caller_(c10::cuda::getCurrentCUDAStream()),
        stream_(settings_.stream ? *settings_.stream
                                 : settings_.pool->stream_for(settings_.stream_priority)) {}

  void begin(Monitor* monitor) {
    if (is_capturing(caller_) || is_capturing(stream_)) throw CaptureError(kNestedCapture);
    check(cudaStreamGetPriority(stream_, &priority_), "read a stream's priority");
    generators_ =
        CaptureGenerators::make(*torch_graph_, stream_.device_index(), settings_.generators);
    wait_for(stream_, caller_);
    stream_guard_.emplace(stream_);
    generators_->begin([&] {
      torch_graph_->capture_begin(settings_.pool->id(),
                                  static_cast<cudaStreamCaptureMode>(settings_.mode));
      phase_ = Phase::Recording;  // From here on, a failure must end the capture.
    });
    auto status = cudaStreamCaptureStatusNone;
    check(cudaStreamGetCaptureInfo(stream_, &status, nullptr, &graph_), "inspect a capture");
    tracing_.emplace(monitor, this, settings_.casts);
    workspaces_.emplace(settings_.for_overlap ? Workspaces::kRing : 1, tracer().allocations());
    constants_.emplace(tracer().allocations());
    if (settings_.for_overlap) delayed_free_.emplace(tracer().allocations());
  }

  ~State() override {
    try {
      if (tracing_) tracing_->stop();
      release_memory();
      if (phase_ == Phase::Recording || phase_ == Phase::Spoiled) abandon();
      generators_.reset();
      if (tracing_) move_leaves(tracer().footprint().outside(), caller_, stream_);
      if (phase_ != Phase::Starting) {
        wait_for(caller_, stream_);
        const auto turn = settings_.pool->take_turn(caller_);
      }
    } catch (const std::exception&) {
      cudaGetLastError();  // The context is lost, and the next CUDA call will say so.
    }
    std::tuple owned(std::move(torch_graph_), std::move(launched_),
                     constants_ ? constants_->blocks() : nullptr);
    constants_.reset();
    dispose(std::move(settings_.pool), std::make_shared<decltype(owned)>(std::move(owned)));
  }

  Recording finish() {
    if (const auto count = node_count(Streams::All)) tracer().claim_nodes(*count);
    const std::lock_guard lock(mutex_);
    tracing_->stop();
    const auto& instructions = tracer().trace().instructions;
    Recording recording = end(!std::ranges::all_of(instructions, &Instruction::understood));
    phase_ = Phase::Finished;
    recording.nodes = log_.nodes();
    recording.program = tracer().take_program();
    stops_.describe(recording, tracer().trace().reads);
    recording.outside = tracer().footprint().outside();
    if (tracer().allocations().take_growth() > 0 || grew_ || recording.pool->bytes() == 0) {
      recording.pool->measure();
    }
    return recording;
  }

  bool leave() noexcept {
    const std::lock_guard lock(mutex_);
    if (phase_ != Phase::Recording) return phase_ == Phase::Left;
    try {
      const at::DisableRecordFunctionGuard unobserved;
      const c10::cuda::CUDAStreamGuard guard(stream_);
      launch(end(true));
      phase_ = Phase::Left;
      turn_.open_gates();
    } catch (const std::exception&) {
      spoil();
    }
    return phase_ == Phase::Left;
  }

  void add_call() {
    tracer().claim_nodes(node_count(Streams::All).value_or(0));
    const std::lock_guard lock(mutex_);
    stops_.add_call(progress());
  }

  Tracer& tracer() { return **tracing_; }
  [[nodiscard]] const Stops& stops() const { return stops_; }
  [[nodiscard]] Phase phase() const { return phase_; }
  [[nodiscard]] const std::vector<uintptr_t>& left_blocks() const { return left_blocks_; }

 private:
  enum class Streams : uint8_t { Current, All };

  [[nodiscard]] c10::cuda::CUDAStream current_stream() const {
    return c10::cuda::getCurrentCUDAStream(stream_.device_index());
  }

  /// Work on a stream that has not joined the capture runs at once, and no replay would repeat it.
  [[nodiscard]] bool is_astray(c10::cuda::CUDAStream stream) const {
    return stream != stream_ && !is_capturing(stream);
  }

  [[nodiscard]] bool is_hidden() const override {
    return settings_.before_launch && (phase_ == Phase::Recording || phase_ == Phase::Spoiled);
  }

  /// A wrapper moves such work to its own stream, which is one of the orders that eager allows.
  bool must_redirect() {
    if (!is_hidden() || !is_astray(current_stream())) return false;
    side_streams_.add(current_stream());
    return true;
  }

  void on_stream_change() override {
    const std::lock_guard lock(mutex_);
    if (must_redirect()) c10::cuda::setCurrentCUDAStream(stream_);
  }

  void before(const RunningOperator& op) override {
    const std::lock_guard lock(mutex_);
    if (op.is_outermost && redirected_ == nullptr && must_redirect()) {
      redirected_ = &op.event;
      redirection_.emplace(stream_);
    }
    const c10::cuda::CUDAStream current = current_stream();
    if (phase_ != Phase::Recording) return;
    if (op.counts_nodes()) op.own.first_node = op.own.end_node = count_nodes(Streams::Current);
    if (is_astray(current)) return;
    if (current != stream_) {
      side_streams_.add(current);
      if (!op.outermost.accesses.empty()) op.outermost.understood = false;
    }
    if (delayed_free_) delayed_free_->before(op);
    workspaces_->before(op, current);
    generators_->before(op);
    constants_->before(op);
  }

  void after(const RunningOperator& op) override {
    const std::lock_guard lock(mutex_);
    try {
      constants_->after(op);
      if (phase_ == Phase::Recording) record(op);
    } catch (const GraphError&) {
      spoil();  // Torch would swallow the error, and the graph would lack something.
    }
    if (redirected_ != &op.event) return;
    redirected_ = nullptr;
    redirection_.reset();
  }

  void record(const RunningOperator& op) {
    const c10::cuda::CUDAStream current = current_stream();
    generators_->after(op);
    if (is_astray(current)) return;
    Instruction& record = op.own;
    if (op.counts_nodes()) record.end_node = count_nodes(Streams::Current);
    if (op.is_outermost) {
      // These may have left their nodes on a stream of their own.
      if (op.facts.collective || (op.facts.foreign && record.end_node == record.first_node)) {
        record.end_node = count_nodes(Streams::All);
      }
      if (current != stream_) record.understood = false;
      if (!invalid_at_ && !is_valid()) invalid_at_ = record.str();
    }
    guard_attention_seeds(op);
    workspaces_->after(op, current);
    if (delayed_free_) delayed_free_->after(op);
    if (settings_.scratch != nullptr && !constants_->uploading()) settings_.scratch->after(op);
    if (!op.is_outermost || current != stream_) return;
    if (const size_t segment = tracer().allocations().take_growth()) {
      grew_ = true;
      if (settings_.spare_bytes == 0) return;
      settings_.spare_bytes -= settings_.pool->grow(segment, settings_.spare_bytes);
      tracer().allocations().take_growth();
    }
  }

  void before_backward() override {
    const std::lock_guard lock(mutex_);
    const int task = torch::autograd::get_current_graph_task_id();
    if (phase_ != Phase::Recording || !settings_.reaches_leaves ||
        std::exchange(backward_task_, task) == task) {
      return;
    }
    move_leaves(tracer().footprint().outside(), stream_);
  }

  Stops::Progress progress() {
    if (phase_ != Phase::Recording || !is_valid() || current_stream() != stream_) {
      throw CaptureError(invalidated());
    }
    const bool opaque =
        !std::ranges::all_of(tracer().trace().instructions, &Instruction::understood);
    return {graph_, stream_, count_nodes(Streams::Current), generators_->states(opaque)};
  }

  std::string begin_read(Extent source, std::span<const OutsideStorage> written) override {
    const std::lock_guard lock(mutex_);
    if (source.bytes() == 0) return stops_.begin_read(), "";
    return stops_.begin_read(progress(), source, written, tracer().trace().instructions);
  }

  bool feign_read(Extent source, const std::string& bytes) override {
    return !settings_.may_leave() && stops_.feign_read(source, bytes);
  }

  void end_read() override { stops_.end_read(); }

  void on_objection() override {
    if (settings_.may_leave && settings_.may_leave()) leave();
  }

  std::optional<uint32_t> node_count(std::optional<uint32_t> at_least) override {
    const auto count = node_count(Streams::Current);
    return count && count == at_least ? node_count(Streams::All) : count;
  }

  std::optional<uint32_t> node_count(Streams streams) {
    const std::lock_guard lock(mutex_);
    if (phase_ != Phase::Recording || !is_valid()) return std::nullopt;
    return count_nodes(streams);
  }

  uint32_t count_nodes(Streams streams) {
    if (streams == Streams::Current) {
      log_.add_stream(current_stream());
    } else if (is_valid()) {
      log_.add_graph(graph_);
    }
    return log_.size();
  }

  std::vector<uintptr_t> addresses(uint32_t node) override {
    const std::lock_guard lock(mutex_);
    return addresses_in(log_.nodes()[node]).value_or(std::vector<uintptr_t>());
  }

  std::vector<uintptr_t> pointers(uint32_t node) override {
    const std::lock_guard lock(mutex_);
    return pointers_in(log_.nodes()[node]);
  }

  [[nodiscard]] bool is_valid() const {
    return capture_status(stream_) == cudaStreamCaptureStatusActive;
  }

  void release_memory() {
    delayed_free_.reset();
    workspaces_.reset();
  }

  /// Ends a valid capture. On failure the capture is still torch's to end; see `abandon`.
  Recording end(bool opaque) {
    const c10::cuda::CUDAStreamGuard guard(stream_);
    if (phase_ != Phase::Recording || !is_valid()) throw CaptureError(invalidated());
    Recording recording;
    if (settings_.before_launch) {
      for (const c10::Stream stream : tracer().trace().streams) {
        if (stream != stream_.unwrap()) side_streams_.add(c10::cuda::CUDAStream(stream));
      }
      side_streams_.join_captured(stream_);
      recording.side_streams = side_streams_;
    }
    recording.rng_states = generators_->states(opaque);
    release_memory();
    phase_ = Phase::Spoiled;
    try {
      end_torch_capture();
    } catch (const c10::Error& error) {
      throw CaptureError(std::string("CUDA could not end the capture: ") +
                         error.what_without_backtrace() +
                         "\nMake the capturing stream wait for every stream that it forked.");
    }
    recording.pool = settings_.pool;
    recording.torch_graph = torch_graph_;
    recording.constants = constants_->blocks();
    recording.graph = torch_graph_->raw_cuda_graph();
    recording.stream_priority = priority_;
    return recording;
  }

  [[nodiscard]] std::string invalidated() const {
    return "CUDA had invalidated the capture" + (invalid_at_ ? " by " + *invalid_at_ : "") +
           ". A capture cannot wait for the GPU, read from it, or copy from the CPU.";
  }

  void end_torch_capture() {
    torch_graph_->end_quietly();
    torch_ended_ = true;
  }

  void launch(const Recording& recording) {
    launched_ = instantiate_graph(recording.graph);
    settings_.pool->suspend();
    left_blocks_ = tracer().allocations().live();
    const auto turn = settings_.pool->take_turn(stream_);
    c10::SmallVector<Copy, 4> words;
    append_positions(recording.rng_states, words);
    copy_now(stream_, {words.data(), words.size()});
    settings_.before_launch();
    recording.side_streams.join(stream_);
    check(cudaGraphLaunch(launched_.get(), stream_), "launch a graph");
    recording.side_streams.fork(stream_);
  }

  /// Keeps the stream capturing, so that the rest of a call whose start never ran does not run.
  void spoil() noexcept {
    phase_ = Phase::Spoiled;
    generators_.reset();
    if (!is_capturing(stream_)) cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed);
    cudaGetLastError();
  }

  /// Torch restores the allocator and the generators only when it ends a capture that is valid, so
  /// it is given an empty one.
  void abandon() {
    const c10::cuda::CUDAStreamGuard guard(stream_);
    drop_capture(stream_);
    if (torch_ended_) return;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed), "abandon a capture");
    end_torch_capture();
  }

  CaptureTurn turn_;
  CaptureSettings settings_;
  c10::cuda::CUDAGuard device_guard_;
  c10::cuda::CUDAStream caller_;
  c10::cuda::CUDAStream stream_;
  std::optional<c10::cuda::CUDAStreamGuard> stream_guard_;
  std::shared_ptr<compat::TorchGraph> torch_graph_ = std::make_shared<compat::TorchGraph>();
  std::unique_ptr<CaptureGenerators> generators_;
  std::optional<Tracing> tracing_;
  std::optional<Workspaces> workspaces_;
  std::optional<DelayedFree> delayed_free_;
  std::optional<Constants> constants_;
  Stops stops_{settings_, caller_};

  std::mutex mutex_;
  std::atomic<Phase> phase_ = Phase::Starting;
  bool torch_ended_ = false;
  bool grew_ = false;
  std::vector<uintptr_t> left_blocks_;
  int priority_ = 0;
  int backward_task_ = -1;
  cudaGraph_t graph_ = nullptr;
  NodeLog log_;
  SideStreams side_streams_;
  std::optional<c10::cuda::CUDAStreamGuard> redirection_;
  const at::RecordFunction* redirected_ = nullptr;
  std::optional<std::string> invalid_at_;
  ExecHandle launched_;
};

Capture::Capture(CaptureTurn turn, CaptureSettings settings, Monitor* monitor)
    : state_(std::make_unique<State>(std::move(turn), std::move(settings))) {
  state_->begin(monitor);
}

Capture::~Capture() = default;
Recording Capture::finish() { return state_->finish(); }
bool Capture::leave() noexcept { return state_->leave(); }
void Capture::add_call() { state_->add_call(); }
bool Capture::has_stops() const { return !state_->stops().empty(); }
bool Capture::left() const { return state_->phase() == State::Phase::Left; }
Tracer& Capture::tracer() { return state_->tracer(); }
const std::vector<uintptr_t>& Capture::left_blocks() const { return state_->left_blocks(); }

}  // namespace cudagraph_ext::detail
