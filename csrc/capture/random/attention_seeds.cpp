#include "attention_seeds.h"

#include <c10/cuda/CUDAStream.h>
#include <torch/csrc/autograd/function.h>

#include <array>

#include "../../driver/copy.h"
#include "../../driver/error.h"
#include "../../driver/streams.h"
#include "../../ir/words.h"

namespace cudagraph_ext::detail {
namespace {

using torch::autograd::variable_list;

constexpr size_t kSeedResult = 2;  ///< The offset follows it.

/// One word's storage, which points either at the GPU or at a copy here.
class Word {
 public:
  explicit Word(const at::Tensor& tensor) : storage_(tensor.storage().getWeakStorageImpl()) {}
  ~Word() { show_on_gpu(); }
  Word(const Word&) = delete;
  Word& operator=(const Word&) = delete;

  void show_on_cpu(cudaStream_t stream) {
    const auto storage = storage_.lock();
    if (!storage) return;
    at::DataPtr& data = storage->_mutable_data_ptr_no_checks();
    read_now(stream, {data.get(), &value_, sizeof value_}, "read the seed of attention's dropout");
    on_gpu_ = std::exchange(data, at::DataPtr(&value_, data.device()));
  }

  void show_on_gpu() {
    const auto storage = on_gpu_ ? storage_.lock() : nullptr;
    if (storage) storage->_mutable_data_ptr_no_checks() = *std::move(on_gpu_);
    on_gpu_.reset();
  }

 private:
  WeakStorage storage_;
  std::optional<at::DataPtr> on_gpu_;
  int64_t value_ = 0;
};

struct Seed {
  Seed(const at::Tensor& seed, const at::Tensor& offset) : both{Word(seed), Word(offset)} {}
  std::array<Word, 2> both;
};

struct Before : torch::autograd::FunctionPreHook {
  explicit Before(std::shared_ptr<Seed> words) : words(std::move(words)) {}

  variable_list operator()(const variable_list& gradients) override {
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    for (Word& word : words->both) {
      word.show_on_gpu();  // The last pass may have ended in an exception.
      if (!is_capturing(stream)) word.show_on_cpu(stream);
    }
    return gradients;
  }

  std::shared_ptr<Seed> words;
};

struct After : torch::autograd::FunctionPostHook {
  explicit After(std::shared_ptr<Seed> words) : words(std::move(words)) {}

  variable_list operator()(const variable_list& results, const variable_list&) override {
    for (Word& word : words->both) word.show_on_gpu();
    return results;
  }

  std::shared_ptr<Seed> words;
};

}  // namespace

void guard_attention_seeds(const RunningOperator& op) {
  if (!is_one_of(op.facts.name, {"aten::_scaled_dot_product_efficient_attention",
                                 "aten::_efficient_attention_forward"})) {
    return;
  }
  const auto results = results_of(op.facts, op.event);
  if (results.size() < kSeedResult + 2) return;
  const auto& node = results[0].toTensor().grad_fn();
  const at::Tensor& seed = results[kSeedResult].toTensor();
  if (!node || !seed.defined() || !seed.is_cuda()) return;
  const auto words = std::make_shared<Seed>(seed, results[kSeedResult + 1].toTensor());
  node->add_pre_hook(std::make_unique<Before>(words));
  node->add_post_hook(std::make_unique<After>(words));
}

bool is_attention_seed_hook(const torch::autograd::FunctionPreHook& hook) {
  return dynamic_cast<const Before*>(&hook) != nullptr;
}

bool is_attention_seed_hook(const torch::autograd::FunctionPostHook& hook) {
  return dynamic_cast<const After*>(&hook) != nullptr;
}

}  // namespace cudagraph_ext::detail
