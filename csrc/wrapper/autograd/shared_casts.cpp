#include "shared_casts.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <thread>
#include <unordered_map>

#include "../../compat/versions.h"
#include "../../trace/tracer.h"
#include "autograd_graph.h"

namespace cudagraph_ext::detail {
namespace {

struct User {
  std::weak_ptr<SharedCasts> casts;
  size_t cast = 0;
  at::ScalarType dtype = at::kHalf;
  std::thread::id thread = std::this_thread::get_id();
};

/// The replays of the present autocast block.
struct Block {
  std::mutex mutex;
  std::optional<WeakTensor> sentinel;  ///< Only autocast's cache holds it, until the block ends.
  std::unordered_multimap<const c10::TensorImpl*, User> users;
  at::CallbackHandle callback = 0;
};

Block& block() {
  static auto* instance = new Block;
  return *instance;
}

at::Tensor cached_cast(const at::Tensor& weight, at::ScalarType dtype) {
  const at::DeviceType device = weight.device().type();
  const auto restore = c10::make_scope_exit([&, outer = at::autocast::get_autocast_dtype(device)] {
    at::autocast::set_autocast_dtype(device, outer);
  });
  at::autocast::set_autocast_dtype(device, dtype);
  return at::autocast::cached_cast(dtype, weight, device);
}

/// Takes this thread's replays that use the weight out of the block, whose lock is held.
std::vector<User> take_users(const c10::TensorImpl* weight) {
  std::vector<User> users;
  for (auto [user, end] = block().users.equal_range(weight); user != end;) {
    const bool ours = user->second.thread == std::this_thread::get_id();
    if (ours) users.push_back(user->second);
    user = ours ? block().users.erase(user) : std::next(user);
  }
  return users;
}

void share_with(const std::vector<User>& users, const at::Tensor& weight) {
  for (const User& user : users) {
    if (const auto casts = user.casts.lock()) {
      casts->share(user.cast, weight, cached_cast(weight, user.dtype));
    }
  }
}

std::unique_ptr<at::ObserverContext> on_operator(const at::RecordFunction& event) {
  std::unique_lock lock(block().mutex);
  if (block().callback != 0 && block().sentinel->expired()) {
    block().users.clear();
    at::removeCallback(std::exchange(block().callback, 0));
  }
  // Inside an operator that it has cast for, autocast is off.
  if (block().users.empty() || !c10::GradMode::is_enabled() ||
      !at::autocast::is_autocast_enabled(at::kCUDA) || !at::autocast::is_autocast_cache_enabled()) {
    return nullptr;
  }
  std::vector<std::pair<const at::Tensor*, std::vector<User>>> found;
  for (const c10::IValue& value : event.inputs()) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      auto users = take_users(tensor.unsafeGetTensorImpl());
      if (!users.empty()) found.emplace_back(&tensor, std::move(users));
    });
  }
  lock.unlock();
  const at::DisableRecordFunctionGuard unobserved;
  for (const auto& [weight, users] : found) share_with(users, *weight);
  return nullptr;
}

WeakTensor find_sentinel() {
  static const auto& leaf = *new at::Tensor(at::empty({0}, at::kFloat).requires_grad_());
  return WeakTensor(cached_cast(leaf, at::kBFloat16).getIntrusivePtr());
}

}  // namespace

std::shared_ptr<SharedCasts> SharedCasts::watch(torch::autograd::Node& node, uint64_t first_number,
                                                std::shared_ptr<std::vector<CastExits>> casts) {
  const at::DisableRecordFunctionGuard unobserved;
  auto self = std::make_shared<SharedCasts>();
  self->node_ = &node;
  self->first_number_ = first_number;
  self->shared_.resize(casts->size());
  self->casts_ = std::move(casts);

  WeakTensor sentinel = find_sentinel();
  std::unique_lock lock(block().mutex);
  if (block().sentinel != sentinel) block().users.clear();
  block().sentinel = std::move(sentinel);
  if (block().callback == 0) {
    block().callback = at::addGlobalCallback(at::RecordFunctionCallback(on_operator)
                                                 .needsInputs(true)
                                                 .scopes({at::RecordScope::FUNCTION}));
  }
  for (size_t i = 0; i < self->casts_->size(); ++i) {
    CastExits& cast = (*self->casts_)[i];
    std::vector<User> users = take_users(cast.weight._unsafe_get_target());
    const size_t references = cast.weight.weak_use_count();
    bool shared = !users.empty();
    if (shared || references != cast.references) {
      lock.unlock();
      const at::Tensor weight(cast.weight.lock());
      // The cache can be asked only by having it cast what it lacks.
      cached_cast(weight, cast.dtype);
      shared |= cast.weight.weak_use_count() == references;
      cast.references = cast.weight.weak_use_count() - 1;
      users.push_back({self, i, cast.dtype});
      if (shared) share_with(users, weight);
      lock.lock();
    }
    if (!shared) block().users.emplace(cast.weight._unsafe_get_target(), User{self, i, cast.dtype});
  }
  return self;
}

std::vector<bool> SharedCasts::close() {
  const std::lock_guard lock(mutex_);
  node_ = nullptr;
  return shared_;
}

void SharedCasts::share(size_t index, const at::Tensor& weight, const at::Tensor& cached) {
  const CastExits& cast = (*casts_)[index];
  const std::lock_guard lock(mutex_);
  if (node_ == nullptr || !cached.grad_fn() || cached.scalar_type() != cast.dtype) return;
  shared_[index] = true;
  for (const size_t use : cast.uses) {
    node_->next_edges()[use] = torch::autograd::impl::gradient_edge(cached);
  }
  // In eager the first use makes the cast, so its gradient comes after that call's and before
  // those of the weight's uses that lie further back.
  cached.grad_fn()->set_sequence_nr(std::min(cached.grad_fn()->sequence_nr(), first_number_ + 1));
  if (cast.later.empty()) return;
  const auto delay = compat::make_node<IdentityNode>();
  delay->set_sequence_nr(first_number_);
  for (const size_t exit : cast.later) {
    delay->add_next_edge(node_->next_edge(exit));
    node_->next_edges()[exit] = {delay, delay->add_input_metadata(weight)};
  }
}

}  // namespace cudagraph_ext::detail
