#include "onlookers.h"

#include <c10/cuda/CUDAStream.h>

#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

namespace cudagraph_ext::detail {

struct Onlookers::Held {
  std::shared_ptr<Tracer> tracer;
  Frontend& frontend;
  std::thread::id thread = std::this_thread::get_id();
  std::atomic<bool> awaited = false;
  std::atomic<bool> over = false;

  /// The next capture may begin before this one's launch.
  static inline std::mutex mutex;
  static inline std::vector<std::shared_ptr<Held>> all;
};

void Onlookers::hold_back(std::shared_ptr<Tracer> tracer) {
  held_.reset(new Held{std::move(tracer), frontend_});
  callback_ = at::addGlobalCallback(at::RecordFunctionCallback(on_operator)
                                        .needsInputs(true)
                                        .scopes({at::RecordScope::FUNCTION}));
  const std::lock_guard lock(Held::mutex);
  Held::all.push_back(held_);
}

Onlookers::~Onlookers() {
  if (!held_) return;
  if (held_->awaited) cudaStreamSynchronize(c10::cuda::getCurrentCUDAStream());
  held_->over = true;
  held_->over.notify_all();
  at::removeCallback(callback_);
  const std::lock_guard lock(Held::mutex);
  std::erase(Held::all, held_);
}

std::unique_ptr<at::ObserverContext> Onlookers::on_operator(const at::RecordFunction& event) {
  std::unique_lock lock(Held::mutex);
  const auto all = Held::all;
  lock.unlock();
  for (const auto& held : all) {
    if (held->thread == std::this_thread::get_id() || Tracer::current() == held->tracer.get())
      continue;
    for (const c10::IValue& value : event.inputs()) {
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
        if (!tensor.is_cuda() || !is_plain(impl) ||
            held->tracer->allocations().find(extent_of(impl).begin).bytes() == 0) {
          return;
        }
        held->awaited = true;
        held->frontend.unlocked([&] { held->over.wait(false); });
      });
    }
  }
  return nullptr;
}

}  // namespace cudagraph_ext::detail
