#include "capture_turn.h"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "../driver/error.h"
#include "disposal.h"

namespace cudagraph_ext::detail {
namespace {

struct Turn {
  std::mutex mutex;
  std::condition_variable given_back;
  std::optional<std::thread::id> holder;
  std::atomic<bool> taken = false;
};

Turn& turn() {
  static auto* instance = new Turn;
  return *instance;
}

}  // namespace

CaptureTurn CaptureTurn::take() {
  std::unique_lock lock(turn().mutex);
  if (turn().holder == std::this_thread::get_id()) throw CaptureError(kNestedCapture);
  turn().given_back.wait(lock, [] { return !turn().holder; });
  turn().holder = std::this_thread::get_id();
  turn().taken = true;
  return {};
}

std::optional<CaptureTurn> CaptureTurn::try_take() {
  const std::lock_guard lock(turn().mutex);
  if (turn().holder) return std::nullopt;
  turn().holder = std::this_thread::get_id();
  turn().taken = true;
  return CaptureTurn();
}

bool CaptureTurn::is_taken() { return turn().taken; }

bool CaptureTurn::is_this_threads() {
  const std::lock_guard lock(turn().mutex);
  return turn().holder == std::this_thread::get_id();
}

bool CaptureTurn::try_close(Gate& gate) {
  return closed_.emplace_back(gate.try_close()) != nullptr;
}

CaptureTurn::~CaptureTurn() {
  if (!held_) return;
  open_gates();
  {
    const std::lock_guard lock(turn().mutex);
    turn().holder.reset();
    turn().taken = false;
  }
  turn().given_back.notify_one();
  dispose_deferred();
}

}  // namespace cudagraph_ext::detail
