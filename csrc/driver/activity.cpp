#include "activity.h"

#include <dirent.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstring>
#include <fstream>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "error.h"
#include "library.h"
#include "task.h"

namespace cudagraph_ext::detail {
namespace {

/// Where a kind of record has its fields. Each CUPTI since 12.0 only adds to the ends of these.
struct RecordLayout {
  uint32_t kind;
  size_t launch;
  size_t node;
  size_t executable;
};

constexpr size_t kStartField = 16;
constexpr size_t kEndField = 24;
constexpr std::array kRecordLayouts = {RecordLayout{10, 92, 144, 156},  // Kernels.
                                       RecordLayout{1, 44, 64, 72},     // Copies.
                                       RecordLayout{2, 44, 64, 72}};    // Fills.

using Lend = void (*)(uint8_t** buffer, size_t* bytes, size_t* most_records);
using TakeBack = void (*)(void* context, uint32_t stream, uint8_t* buffer, size_t bytes,
                          size_t used);
using OnCall = void (*)(void* user, uint32_t domain, uint32_t function, const uint32_t* site);

/// Each function returns zero for success.
struct Cupti {
  SharedLibrary library{"CUPTI", "libcupti.so." + std::to_string(CUDART_VERSION / 1000)};
  int (*describe)(int, const char**) = library["cuptiGetResultString"];
  int (*use_buffers)(Lend, TakeBack) = library["cuptiActivityRegisterCallbacks"];
  int (*use_clock)(uint64_t (*)()) = library["cuptiActivityRegisterTimestampCallback"];
  int (*enable)(uint32_t) = library["cuptiActivityEnable"];
  int (*disable)(uint32_t) = library["cuptiActivityDisable"];
  int (*flush)(uint32_t) = library["cuptiActivityFlushAll"];
  int (*next)(uint8_t*, size_t, const char**) = library["cuptiActivityGetNextRecord"];
  int (*executable_id)(cudaGraphExec_t, uint32_t*) = library["cuptiGetGraphExecId"];
  int (*node_id)(cudaGraphNode_t, uint64_t*) = library["cuptiGetGraphNodeId"];
  int (*subscribe)(void**, OnCall, void*) = library["cuptiSubscribe"];
  int (*follow)(uint32_t, void*, uint32_t) = library["cuptiEnableDomain"];
  int (*detach)() = library["cuptiFinalize"];

  std::mutex mutex;
  std::vector<Activity> activities;
};

Cupti& cupti() {
  static auto& functions = *new Cupti;
  return functions;
}

void check_cupti(int result) {
  if (result == 0) return;
  const char* text = "an unknown error";
  cupti().describe(result, &text);
  throw GraphError(std::string("cannot profile: CUPTI answers ") + text +
                   ". It serves one profiler at a time.");
}

template <class Field>
Field field_at(const char* record, size_t offset) {
  Field value;
  std::memcpy(&value, record + offset, sizeof(value));
  return value;
}

void lend_buffer(uint8_t** buffer, size_t* bytes, size_t* most_records) {
  *bytes = size_t{4} << 20;
  *buffer = new uint8_t[*bytes];
  *most_records = 0;
}

void take_buffer_back(void*, uint32_t, uint8_t* buffer, size_t, size_t used) {
  const std::lock_guard lock(cupti().mutex);
  for (const char* record = nullptr; cupti().next(buffer, used, &record) == 0;) {
    for (const RecordLayout& layout : kRecordLayouts) {
      if (field_at<uint32_t>(record, 0) != layout.kind) continue;
      // The lower half of a node's number counts within its graph.
      const Activity activity{
          field_at<uint32_t>(record, layout.executable), field_at<uint32_t>(record, layout.node),
          field_at<uint32_t>(record, layout.launch), field_at<uint64_t>(record, kStartField),
          field_at<uint64_t>(record, kEndField)};
      if (activity.executable != 0 && activity.end != 0) cupti().activities.push_back(activity);
    }
  }
  delete[] buffer;
}

// It is safest to detach as a call of CUDA's returns, but only one client can be told of those.
void detach_cupti() {
  constexpr uint32_t kRuntimeCalls = 2;
  static constexpr uint32_t kReturning = 1;
  static thread_local bool is_due = false;
  const auto on_call = [](void*, uint32_t, uint32_t, const uint32_t* site) {
    if (*site == kReturning && std::exchange(is_due, false)) cupti().detach();
  };
  is_due = true;
  void* subscriber = nullptr;
  int device = 0;
  if (cupti().subscribe(&subscriber, on_call, nullptr) == 0 &&
      cupti().follow(1, subscriber, kRuntimeCalls) == 0) {
    cudaGetDevice(&device);
  }
  if (std::exchange(is_due, false)) cupti().detach();
}

bool do_other_threads_sleep() {
  const std::unique_ptr<DIR, int (*)(DIR*)> threads(opendir("/proc/self/task"), closedir);
  if (!threads) return false;
  const std::string own = std::to_string(gettid());
  while (const dirent* thread = readdir(threads.get())) {
    if (thread->d_name[0] == '.' || thread->d_name == own) continue;
    std::string status;
    std::getline(std::ifstream(std::string("/proc/self/task/") + thread->d_name + "/stat"), status);
    // The state follows the thread's name. One that has just ended has no line.
    if (!status.empty() && status.compare(status.rfind(')'), 3, ") S") != 0) return false;
  }
  return true;
}

uint64_t nanoseconds_now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

// Torch's profiler leaves its own buffers in place, and a clock that counts cycles.
void start_activities() {
  check_cupti(cupti().use_buffers(lend_buffer, take_buffer_back));
  check_cupti(cupti().use_clock(nanoseconds_now));
  for (const RecordLayout& layout : kRecordLayouts) check_cupti(cupti().enable(layout.kind));
}

std::vector<Activity> stop_activities() {
  constexpr uint32_t kAlsoUnfinished = 1;
  for (const RecordLayout& layout : kRecordLayouts) cupti().disable(layout.kind);
  check_cupti(cupti().flush(kAlsoUnfinished));
  const std::lock_guard lock(cupti().mutex);
  return std::exchange(cupti().activities, {});
}

void detach_if_quiet() {
  constexpr int kMostLooks = 50;
  constexpr int kQuietLooks = 2;
  const std::unique_lock paused = Task::pause_all();
  for (int looks = 0, quiet = 0; looks < kMostLooks; ++looks) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    quiet = do_other_threads_sleep() ? quiet + 1 : 0;
    if (quiet == kQuietLooks) return detach_cupti();
  }
}

uint32_t activity_id(cudaGraphExec_t executable) {
  uint32_t id = 0;
  check_cupti(cupti().executable_id(executable, &id));
  return id;
}

uint32_t activity_id(cudaGraphNode_t node) {
  uint64_t id = 0;
  check_cupti(cupti().node_id(node, &id));
  return static_cast<uint32_t>(id);
}

}  // namespace cudagraph_ext::detail
