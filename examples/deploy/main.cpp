// Runs a model that export.py saved, on random inputs, and compares it with plain TorchScript:
//
//   run_model resnet50.pt 1 3 224 224

#include <ATen/ops/equal.h>
#include <ATen/ops/randn.h>
#include <c10/core/InferenceMode.h>
#include <cudagraph_ext/cudagraph_ext.h>
#include <torch/cuda.h>

#include <charconv>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr int kCalls = 10;

int64_t parse_size(const std::string& text) {
  int64_t size = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, size).ptr != end || size <= 0) {
    throw std::invalid_argument("a size must be a positive number, not '" + text + "'");
  }
  return size;
}

bool run(const std::string& path, const std::vector<int64_t>& shape) {
  const at::Device device(torch::cuda::is_available() ? at::kCUDA : at::kCPU);
  const c10::InferenceMode inference;

  // This and `forward` are all that a program needs: the model captures itself.
  auto model = torch::jit::load(path, device);
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;
  for (int call = 0; call < kCalls; ++call) {
    inputs.push_back(at::randn(shape, device));
    outputs.push_back(model.forward({inputs.back()}).toTensor());
  }

  // The rest shows what happened.
  const cudagraph_ext::GraphedModule handle(model);
  const cudagraph_ext::Report report = handle.explain();
  std::cout << report.str() << "\n";
  for (const auto& graph : handle.graphs()) {
    std::cout << graph->name() << ": " << graph->statistics().node_count << " nodes\n";
  }
  std::cout << "On " << device << ", " << report.replays << " of " << kCalls << " were replayed.\n";

  // TorchScript's first calls run before it has fused anything, and may round differently.
  auto options = cudagraph_ext::options();
  options.enable_cuda_graphs = false;
  cudagraph_ext::configure(options);
  bool equal = true;
  for (int call = kCalls / 2; call < kCalls; ++call) {
    equal &= at::equal(model.forward({inputs[call]}).toTensor(), outputs[call]);
  }
  std::cout << "The results " << (equal ? "equal" : "differ from") << " plain TorchScript's.\n";
  return equal;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: run_model MODEL.pt SIZE...   (the sizes are the input's shape)\n";
    return 2;
  }
  try {
    std::vector<int64_t> shape;
    for (int i = 2; i < argc; ++i) shape.push_back(parse_size(argv[i]));
    return run(argv[1], shape) ? 0 : 1;
  } catch (const c10::Error& error) {
    std::cerr << "run_model: " << error.what_without_backtrace() << "\n";
  } catch (const std::exception& error) {
    std::cerr << "run_model: " << error.what() << "\n";
  }
  return 1;
}
