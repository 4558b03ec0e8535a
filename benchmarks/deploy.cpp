// Times one exported model from C++, three ways, and prints JSON. deploy.py drives it:
//
//   benchmark_deploy ROUNDS PLAIN.pt SCRIPTED.pt SIZE...
//   benchmark_deploy ROUNDS PACKAGE.pt2 SIZE...

#include <ATen/Context.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/equal.h>
#include <ATen/ops/randn.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <iostream>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "../csrc/cudagraph_ext.h"

namespace {

namespace cg = cudagraph_ext;
using Model = std::function<at::Tensor(const at::Tensor&)>;

// Enough for TorchScript's executor to settle, and for the wrapper to choose between its forms.
constexpr int kWarmupCalls = 200;
constexpr int kCallsPerRound = 20;

struct Peer {
  std::string name;
  Model model;
  std::vector<double> microseconds{};
};

/// In bf16, and channels last if it is an image, as the models are.
at::Tensor random_input(std::span<const std::string> sizes) {
  std::vector<int64_t> shape;
  for (const auto& size : sizes) shape.push_back(std::stoll(size));
  const at::Tensor input = at::randn(shape, at::device(at::kCUDA).dtype(at::kBFloat16));
  return input.dim() == 4 ? input.contiguous(at::MemoryFormat::ChannelsLast) : input;
}

/// The graph that one writes by hand, with its copy in and its clone out.
Model by_hand(const Model& model, const at::Tensor& example) {
  const at::Tensor input = example.clone();
  auto graph = std::make_shared<at::cuda::CUDAGraph>();
  c10::cuda::device_synchronize();
  const c10::cuda::CUDAStreamGuard side(c10::cuda::getStreamFromPool());
  for (int call = 0; call < 10; ++call) model(input);
  c10::cuda::device_synchronize();
  graph->capture_begin();
  const at::Tensor output = model(input);
  graph->capture_end();
  return [graph, input, output](const at::Tensor& x) {
    input.copy_(x);
    graph->replay();
    return output.clone();
  };
}

double time_call(const Model& model, const at::Tensor& input) {
  const auto start = std::chrono::steady_clock::now();
  const at::Tensor output = model(input);
  c10::cuda::getCurrentCUDAStream().synchronize();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

double median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

void compare(const Model& plain, const Model& ours, const cg::detail::WrapperHandle& wrapper,
             const at::Tensor& input, int rounds) {
  std::vector<Peer> peers = {{"plain", plain}, {"by_hand", by_hand(plain, input)}, {"ours", ours}};
  for (const Peer& peer : peers) {
    for (int call = 0; call < kWarmupCalls; ++call) time_call(peer.model, input);
  }
  wrapper.settle();
  for (int call = 0; call < kWarmupCalls; ++call) time_call(ours, input);
  // The peers take turns, so that a change in the machine's speed falls on all of them alike.
  const int64_t replays_before = wrapper.explain().replays;
  for (int round = 0; round < rounds; ++round) {
    for (Peer& peer : peers) {
      for (int call = 0; call < kCallsPerRound; ++call) {
        peer.microseconds.push_back(time_call(peer.model, input));
      }
    }
  }
  const bool replayed = wrapper.explain().replays - replays_before == rounds * kCallsPerRound;
  if (!replayed) std::cerr << wrapper.explain().str() << "\n";

  const at::Tensor other = input.clone().normal_();
  std::cout << std::boolalpha << "{";
  for (const Peer& peer : peers) {
    std::cout << '"' << peer.name << "\": {\"median_us\": " << median(peer.microseconds)
              << ", \"equal\": " << at::equal(peer.model(other), plain(other)) << "}, ";
  }
  std::cout << "\"replayed\": " << replayed << "}\n";
}

void run(std::span<const std::string> arguments) {
  at::globalContext().setDeterministicCuDNN(true);
  const c10::InferenceMode inference;
  const int rounds = std::max(1, std::stoi(arguments[0]));
  if (arguments[1].ends_with(".pt2")) {
    torch::inductor::AOTIModelPackageLoader package(arguments[1], "model",
                                                    /*run_single_threaded=*/true);
    const cg::GraphedFunction fast(
        [&](const std::vector<at::Tensor>& x) { return package.run(x); });
    compare([&](const at::Tensor& x) { return package.run({x}).front(); },
            [&](const at::Tensor& x) { return fast({x}).front(); }, fast,
            random_input(arguments.subspan(2)), rounds);
    return;
  }
  auto plain = torch::jit::load(arguments[1], at::Device(at::kCUDA));
  auto scripted = torch::jit::load(arguments[2], at::Device(at::kCUDA));
  compare([&](const at::Tensor& x) { return plain.forward({x}).toTensor(); },
          [&](const at::Tensor& x) { return scripted.forward({x}).toTensor(); },
          cg::GraphedModule(scripted), random_input(arguments.subspan(3)), rounds);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 4) {
    std::cerr << "usage: benchmark_deploy ROUNDS (PLAIN.pt SCRIPTED.pt | PACKAGE.pt2) SIZE...\n";
    return 2;
  }
  try {
    run(std::vector<std::string>(argv + 1, argv + argc));
  } catch (const std::exception& error) {
    std::cerr << "benchmark_deploy: " << error.what() << "\n";
    return 1;
  }
}
