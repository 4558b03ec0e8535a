#pragma once

#include <c10/cuda/CUDAStream.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <string>

#include "../driver/task.h"
#include "../policy/contest.h"
#include "../trace/reason.h"
#include "executable.h"
#include "fuser.h"
#include "launch_options.h"

namespace cudagraph_ext::detail {

/// What a launcher has done since it was made.
struct LaunchCounts {
  int64_t launches = 0;
  int64_t instantiations = 0;
  int64_t updates = 0;
  int64_t optimizations = 0;
  int64_t errors = 0;
  uint64_t total_nanoseconds = 0;
  uint64_t last_nanoseconds = 0;
  std::optional<std::chrono::system_clock::time_point> last_launched_at;
  // Of what it holds now.
  int64_t nodes = 0;
  int64_t launched_nodes = 0;
  int64_t edges = 0;
  int64_t bytes = 0;
  std::string fusion_note;  ///< Why some kernels could not be fused, if they could not.
};

/// Thrown when a value is not the one that was captured. The launch has left no trace.
struct CheckFailed {
  Reason reason;
};

/// Launches a recording to a plan. Threads may share it. A change that throws changes nothing.
///
/// Its lock is taken before a pool's. Nothing is disposed of under it, since that waits for the GPU
/// and may need Python's lock: what must go is moved to a local that is declared before the lock.
class Launcher {
 public:
  Launcher(std::string name, c10::DeviceIndex device) : name_(std::move(name)), device_(device) {}

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] c10::DeviceIndex device() const { return device_; }
  /// Takes no lock.
  [[nodiscard]] bool loaded() const { return loaded_.load(std::memory_order_acquire); }

  /// Launches with this call's copies, after appending the RNG states' to `gather`. The device must
  /// be current. It waits for the checks, and throws CheckFailed. Later steps must follow the first
  /// in order, with no other launch between them.
  void launch(c10::SmallVectorImpl<Copy>& gather, std::span<const Copy> scatter,
              c10::cuda::CUDAStream stream, LaunchOptions options, size_t step = 0);

  /// The nanoseconds that a launch takes on the GPU, or zero if that is not known. Takes no lock.
  [[nodiscard]] int64_t gpu_time() const { return gpu_time_.load(std::memory_order_relaxed); }

  /// Has other threads begin the overlap and the fusion that are due later, if any are.
  void hasten();
  enum class Fusion : uint8_t { Await, Drop };
  /// Waits for those threads, and ends a contest. A fusion that is under way then needs one launch.
  void settle(Fusion fusion = Fusion::Await);

  [[nodiscard]] LaunchCounts counts();
  /// Null unless it is loaded.
  [[nodiscard]] std::shared_ptr<const CapturedGraph> captured();

  enum class Errors : uint8_t { Counted, Uncounted };
  /// Rethrows the exception that is being handled, with the graph's name if it is one of ours.
  [[noreturn]] void rethrow(Errors errors);
  void count_error() { ++errors_; }
  void require_loaded() const;

  // One thread at a time may use the members below, on the device. Their errors lack the name.

  /// Takes another recording, by an update in place where CUDA can.
  void load(std::shared_ptr<const CapturedGraph> captured, std::vector<NodeAttribute> attributes,
            std::shared_ptr<const Overlap> overlap, const std::vector<bool>& enabled);
  /// Fills a new launcher. With an overlap, its first launches time both forms and keep the faster.
  void load_for_contest(std::shared_ptr<const CapturedGraph> captured, LaunchPlan plan);
  /// Fills a new launcher, with an executable of its own.
  void copy_from(Launcher& original);
  void unload();

  // These need a recording. Any change ends a contest.
  void set_enabled(std::span<const uint32_t> nodes, bool enabled);
  void set_attributes(std::vector<NodeAttribute> attributes);
  /// Lets work overlap, unless it does already. Returns whether anything changed.
  bool optimize();
  /// Compiles the fused form, which the next launch checks. Returns whether that is a change.
  bool fuse();

  /// Calls `read` with the executable that is in use, under the lock.
  template <class Read>
  auto inspect(Read read) {
    const std::lock_guard lock(mutex_);
    return read(static_cast<const Executable&>(*current_));
  }

  /// What a profiler may watch beside the launcher itself: its wrapper's rules. Set it before
  /// loading.
  const void* owner = this;

 private:
  /// The overlapped form, in the making.
  struct Improvement {
    std::shared_ptr<const Overlap> overlap;
    Executable::Pointer executable;
    std::optional<Task> task;
  };

  std::shared_ptr<const Clock> new_clock();
  Executable::Pointer instantiate(const LaunchPlan& plan, std::shared_ptr<const Clock> clock,
                                  const std::vector<bool>& enabled);
  void replace(LaunchPlan plan, Retired& retired);
  void launch_stages(Executable& executable, size_t step, std::span<const Copy> gather,
                     std::span<const Copy> scatter, cudaStream_t stream);

  // These are in launcher_forms.cpp.
  Executable& choose(cudaStream_t stream, Retired& retired);
  /// The form that has launched the step before.
  Executable& resume();
  void challenge_with(Executable::Pointer executable, LaunchPlan plan, Retired& retired);
  void start_fusion();
  /// Returns whether the next launch is to be the fuser's.
  bool advance_fusion(bool wait, Retired& retired);
  Executable& next_contestant(Retired& retired);
  void end_contest(Retired& retired);
  void start_improvement();
  void adopt_improvement(Retired& retired);
  void drop_improvement(Retired& retired);
  void yield_to(cudaStream_t stream, Retired& retired);

  const std::string name_;
  const c10::DeviceIndex device_;
  std::atomic<bool> loaded_ = false;
  std::atomic<int64_t> errors_ = 0;
  std::atomic<int64_t> gpu_time_ = 0;

  std::mutex mutex_;
  std::shared_ptr<const CapturedGraph> captured_;
  bool gains_nothing_ = false;  ///< The passes have found no overlap in `captured_`.
  LaunchPlan plan_;             ///< Of `current_`.
  Executable::Pointer current_;
  Executable::Pointer rival_;  ///< The form before `current_`, during a contest with it.
  LaunchPlan rival_plan_;
  Contest contest_;
  bool holds_contests_ = false;  ///< For a fusion that the user has not asked for.
  bool overlap_has_lost_ = false;
  std::optional<FusedGroups> groups_;  ///< While `current_` is fused.
  std::unique_ptr<Fuser> fuser_;
  std::string fusion_note_;
  /// The last stream that was found to have no more than the default priority.
  std::optional<cudaStream_t> ordinary_stream_;
  std::vector<std::shared_ptr<const Clock>> clocks_;
  const Clock* last_clock_ = nullptr;
  LaunchCounts counts_;
  std::unique_ptr<Improvement> improvement_;  ///< It uses the rest, so it goes first.
};

}  // namespace cudagraph_ext::detail
