#include "self_check.h"

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <array>
#include <future>
#include <mutex>
#include <string_view>

#include "../capture/capture.h"
#include "../compat/versions.h"
#include "../driver/environment.h"
#include "../ir/printable.h"
#include "../trace/tracer.h"
#include "launcher.h"

namespace cudagraph_ext::detail {
namespace {

/// It says nothing about the mechanism.
struct DeviceBusy : GraphError {
  DeviceBusy() : GraphError("another thread is waiting for the GPU") {}
};

void expect(bool holds, const char* failure) {
  if (!holds) throw GraphError(failure);
}

/// Runs on a stream that nobody else has.
class SelfCheck {
 public:
  explicit SelfCheck(c10::DeviceIndex device) : device_(device) {}

  void capture() {
    Launcher launcher("self-check", device_);
    load(launcher, record([&] { result_.copy_(input_.mul(3).add(1)); }));
    for (const int value : {2, 5}) {
      input_.fill_(value);
      replay(launcher);
      expect(result_.equal(input_.mul(3).add(1)), "a replay's result is not the eager one");
    }
  }

  void random_numbers() {
    const auto draw = [](const at::Tensor& into, const at::Generator& generator) {
      into.uniform_(0, 1, generator);
      into.add_(into.clone().normal_(0, 1, generator));
    };
    const at::Generator own = make_generator(1);
    Recording recording = record([&] {
      draw(input_, default_generator());
      draw(result_, own);
    });
    expect(recording.rng_states.size() == 2, "a capture missed a draw");
    // Other threads may be drawing from the default generator, so its place is taken by another.
    recording.rng_states[0].generator = make_generator(0);
    Launcher launcher("self-check", device_);
    load(launcher, std::move(recording));
    const std::array twins{make_generator(0), make_generator(1)};
    const at::Tensor eager = make_tensor();
    for (int turn = 0; turn < 2; ++turn) {
      replay(launcher);
      for (const size_t i : {0, 1}) {
        draw(eager, twins[i]);
        expect(eager.equal(i == 0 ? input_ : result_), "a replay drew other numbers than eager");
      }
    }
  }

  void recovery() {
    leave_capture();
    spoil_capture();
    expect(!is_capturing(pool_->stream()), "a failed capture was not ended");
    const std::shared_lock gate(generator_gate());
    at::CUDAGeneratorImpl& generator = impl_of(default_generator());
    const std::lock_guard lock(generator.mutex_);
    expect(!generator.philox_cuda_state(0).captured_, "a failed capture kept a generator");
  }

 private:
  [[nodiscard]] at::Tensor make_tensor() const {
    constexpr int64_t kElements = 1000;
    return at::zeros(kElements,
                     at::TensorOptions(at::Device(at::kCUDA, device_)).dtype(at::kFloat));
  }

  [[nodiscard]] at::Generator make_generator(uint64_t seed) const {
    at::Generator generator = at::cuda::detail::createCUDAGenerator(device_);
    generator.set_current_seed(seed);
    return generator;
  }

  [[nodiscard]] const at::Generator& default_generator() const {
    return at::cuda::detail::getDefaultCUDAGenerator(device_);
  }

  /// As a wrapper does.
  std::unique_ptr<Capture> begin() {
    CaptureTurn turn = CaptureTurn::take();
    CaptureSettings settings;
    settings.pool = pool_ = Pool::make_private(device_, false);
    settings.mode = CaptureMode::RELAXED;
    settings.before_launch = [] {};
    if (!turn.try_close(device_gate())) throw DeviceBusy();
    return std::make_unique<Capture>(std::move(turn), std::move(settings), nullptr);
  }

  Recording record(c10::function_ref<void()> work) {
    const std::unique_ptr<Capture> capture = begin();
    work();
    Recording recording = capture->finish();
    const Allocations& blocks = capture->tracer().allocations();
    expect(!recording.nodes.empty() &&
               std::ranges::all_of(recording.program.instructions, &Instruction::understood),
           "the trace missed an operator");
    expect(blocks.total_count() > 0 && blocks.live_count() == 0,
           "the trace lost count of the memory");
    return recording;
  }

  static void load(Launcher& launcher, Recording recording) {
    const auto shared = std::make_shared<const Recording>(std::move(recording));
    launcher.load_for_contest(std::make_shared<const CapturedGraph>(shared), {});
  }

  static void replay(Launcher& launcher) {
    c10::SmallVector<Copy, 4> stores;
    launcher.launch(stores, {}, c10::cuda::getCurrentCUDAStream(), {});
  }

  void leave_capture() {
    {
      const std::unique_ptr<Capture> capture = begin();
      result_.add_(1);
      expect(capture->leave(), "a capture could not be left");
      result_.mul_(3);
    }
    expect(result_.equal(input_.add(3)), "a capture that was left did not run");
  }

  void spoil_capture() {
    const std::unique_ptr<Capture> capture = begin();
    result_.uniform_();
    const cudaError_t waited = cudaStreamSynchronize(c10::cuda::getCurrentCUDAStream());
    cudaGetLastError();
    // To leave a capture that is whole would draw from the user's generator.
    expect(waited != cudaSuccess, "a wait did not fail a capture");
    expect(!capture->leave(), "a capture that had failed was launched");
  }

  c10::DeviceIndex device_;
  RelaxedThread relaxed_;
  c10::cuda::CUDAGuard device_guard_{device_};
  BorrowedStream stream_{device_, 0};
  c10::cuda::CUDAStreamGuard stream_guard_{
      c10::cuda::getStreamFromExternal(stream_.get(), device_)};
  at::Tensor input_ = make_tensor();
  at::Tensor result_ = make_tensor();
  std::shared_ptr<Pool> pool_;
};

}  // namespace

// A new thread has none of the caller's modes.
void try_mechanism(Mechanism mechanism, c10::DeviceIndex device) {
  std::async(std::launch::async, [=] {
    SelfCheck check(device);
    if (mechanism == Mechanism::Recovery) check.recovery();
    // After a failure, the next capture must work too.
    mechanism == Mechanism::RandomNumbers ? check.random_numbers() : check.capture();
  }).get();
}

bool is_tried_build() { return CUDAGRAPH_EXT_TORCH == 211 && CUDART_VERSION / 1000 == 13; }

std::optional<std::string> failed_self_check(c10::DeviceIndex device) {
  static std::mutex mutex;
  static bool settled = is_tried_build() && !is_switched_on("CUDAGRAPH_EXT_SELF_CHECK");
  static std::optional<std::string> failure;
  const std::lock_guard lock(mutex);
  if (settled) return failure;
  const auto describe = [](const std::exception& error) {
    return "the self-check failed with torch " TORCH_VERSION ": " + first_line(error.what());
  };
  try {
    for (const auto mechanism :
         {Mechanism::Capture, Mechanism::RandomNumbers, Mechanism::Recovery}) {
      try_mechanism(mechanism, device);
    }
  } catch (const DeviceBusy& error) {
    return describe(error);
  } catch (const c10::OutOfMemoryError& error) {
    return describe(error);
  } catch (const std::exception& error) {
    failure = describe(error);
  }
  settled = true;
  return failure;
}

}  // namespace cudagraph_ext::detail
