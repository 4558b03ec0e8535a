#include "tape.h"

#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include <algorithm>
#include <unordered_map>

#include "../../capture/random/attention_seeds.h"
#include "../call.h"
#include "autograd_graph.h"
#include "inner_results.h"

namespace cudagraph_ext::detail {
namespace {

namespace autograd = torch::autograd;
using autograd::Node;

autograd::Edge make_sink(const at::Tensor& like) {
  auto sink = compat::make_node<IdentityNode>();
  sink->add_input_metadata(like);
  return {std::move(sink), 0};
}

const autograd::AccumulateGrad* as_leaf(const Node* node) {
  return dynamic_cast<const autograd::AccumulateGrad*>(node);
}

uint32_t drift(const Tape::Stamp& stamp) {
  return stamp.counter.enabled() ? stamp.counter.current_version() - stamp.version : 0;
}

[[noreturn]] void refuse(std::string cause, std::string remedy) {
  throw Refusal{because(std::move(cause), std::move(remedy))};
}

}  // namespace

bool is_torchs_own(Node& node) {
  const auto is_ours = [](const auto& hook) { return is_attention_seed_hook(*hook); };
  // This one holds the node of an operation in place on a view, which may be the user's.
  const auto* slices = dynamic_cast<const autograd::CopySlices*>(&node);
  return (std::string_view(typeid(node).name()).find("generated") != std::string_view::npos ||
          (slices != nullptr && slices->fn && is_torchs_own(*slices->fn)) ||
          node.name().ends_with("CopyBackwards")) &&
         std::ranges::all_of(node.pre_hooks(), is_ours) &&
         std::ranges::all_of(node.post_hooks(), is_ours) && node.tensor_pre_hooks().empty();
}

void connect(at::TensorList staged, at::TensorList real) {
  for (size_t i = 0; i < real.size(); ++i) {
    if (!real[i].requires_grad() || staged[i].requires_grad()) continue;
    auto identity = compat::make_node<IdentityNode>();
    identity->add_next_edge(autograd::impl::gradient_edge(real[i]));
    identity->add_input_metadata(staged[i]);
    autograd::impl::set_gradient_edge(staged[i], {std::move(identity), 0});
  }
}

Tape::Tape(at::TensorList outputs, std::vector<size_t> differentiable, at::TensorList staged,
           const Outside& outside, uint64_t first_sequence_number,
           const std::optional<WeightCasts>& casts)
    : differentiable_(std::move(differentiable)),
      length_(at::sequence_number::peek() - first_sequence_number) {
  for (const size_t index : differentiable_) {
    roots_.push_back(autograd::impl::gradient_edge(outputs[index]));
    note_saved(*outputs[index].unsafeGetTensorImpl(), Saved::Source::Output, index);
  }
  for (const autograd::Edge& edge : inner_roots(roots_)) {
    inner_outputs_.push_back(std::ranges::find(roots_, edge) - roots_.begin());
  }
  for (size_t i = 0; i < staged.size(); ++i) {
    note_saved(*staged[i].unsafeGetTensorImpl(), Saved::Source::Input, i);
  }
  for (const OutsideTensor& guard : outside.tensors) {
    const c10::TensorImpl& tensor = *guard.tensor._unsafe_get_target();
    note_saved(
        tensor,
        version_of(tensor) == guard.version ? Saved::Source::Outside : Saved::Source::Written, 0);
  }
  find_exits(staged, outside, first_sequence_number, casts);
}

void Tape::find_exits(at::TensorList staged, const Outside& outside, uint64_t first_sequence_number,
                      const std::optional<WeightCasts>& casts) {
  std::unordered_map<const Node*, size_t> input_of;
  for (size_t i = 0; i < staged.size(); ++i) {
    if (staged[i].requires_grad()) input_of.emplace(staged[i].grad_fn().get(), i);
  }
  std::unordered_map<const Node*, at::Tensor> cast_of;
  if (casts) {
    for (const auto& [_, cast] : casts->all()) cast_of.emplace(cast.grad_fn().get(), cast);
  }
  std::vector<std::pair<Node*, size_t>> crossings;
  walk(roots_, [&](Node& node) {
    if (input_of.contains(&node) || as_leaf(&node) != nullptr) return false;
    if (node.sequence_nr() < first_sequence_number) {
      refuse("uses a tensor that has autograd history from before the call",
             "Pass that tensor as an argument, or compute it inside the call.");
    }
    if (node.name() == "CompiledFunctionBackward") {
      refuse("is compiled and needs gradients",
             "Wrap the whole step, with its backward pass, instead of the compiled module.");
    }
    if (node.name() == "CheckpointFunctionBackward") {
      refuse("has a reentrant checkpoint", "Pass use_reentrant=False, or wrap the whole step.");
    }
    plain_ &= is_torchs_own(node);
    for (size_t i = 0; i < node.num_outputs(); ++i) {
      const Node* next = node.next_edge(i).function.get();
      if (input_of.contains(next) || cast_of.contains(next) || as_leaf(next) != nullptr) {
        crossings.emplace_back(&node, i);
      }
    }
    return true;
  });
  std::ranges::sort(crossings, {},
                    [](const auto& it) { return std::pair(~it.first->sequence_nr(), it.second); });

  std::unordered_set<const c10::TensorImpl*> known;
  for (const OutsideTensor& guard : outside.tensors)
    known.insert(guard.tensor._unsafe_get_target());
  // Nobody can see the gradient of a leaf that the call has made and not hooked.
  const auto is_unseen = [&](const auto& crossing) {
    Node* next = crossing.first->next_edge(crossing.second).function.get();
    const auto* leaf = as_leaf(next);
    return leaf != nullptr && !known.contains(leaf->variable.unsafeGetTensorImpl()) &&
           !cast_of.contains(crossing.first) && next->pre_hooks().empty() &&
           next->post_hooks().empty() && autograd::impl::hooks(leaf->variable).empty() &&
           !autograd::impl::post_acc_grad_hooks(leaf->variable);
  };
  if (!std::ranges::all_of(crossings, is_unseen)) std::erase_if(crossings, is_unseen);
  std::unordered_map<const Node*, size_t> first_to;
  std::unordered_map<const Node*, size_t> past_cast;  ///< By a leaf's node.
  for (size_t i = 0; i < crossings.size(); ++i) {
    Exit& exit = exits_.emplace_back();
    std::tie(exit.from, exit.edge) = crossings[i];
    const autograd::Edge& edge = exit.from->next_edge(exit.edge);
    const Node* next = edge.function.get();
    exit.first = first_to.try_emplace(next, i).first->second;
    if (const auto input = input_of.find(next); input != input_of.end()) {
      exit.input = input->second;
      exit.sink = make_sink(staged[input->second]);
      continue;
    }
    const auto cast = cast_of.find(next);
    const at::Tensor& leaf =
        as_leaf(cast == cast_of.end() ? next : next->next_edge(0).function.get())->variable;
    if (!known.contains(leaf.unsafeGetTensorImpl())) {
      refuse("makes a new tensor that requires gradients",
             "Make it outside the call, as a parameter or an argument.");
    }
    exit.leaf = WeakTensor(leaf.getIntrusivePtr());
    exit.sink = make_sink(cast == cast_of.end() ? leaf : cast->second);
    if (cast != cast_of.end()) {
      if (exit.first == i) {
        exit.cast = casts_->size();
        casts_->push_back({*exit.leaf, cast->second.scalar_type()});
        cast_nodes_.push_back(edge);
      }
      exit.cast = exits_[exit.first].cast;
      (*casts_)[*exit.cast].uses.push_back(i);
    } else if (cast_of.contains(exit.from)) {
      const size_t index = past_cast[next] = *exits_[first_to.at(exit.from)].cast;
      (*casts_)[index].exit = i;
    } else if (const auto earlier = past_cast.find(next); earlier != past_cast.end()) {
      (*casts_)[earlier->second].later.push_back(i);
    }
  }
}

void Tape::note_saved(const c10::TensorImpl& tensor, Saved::Source source, size_t index) {
  if (!tensor.version_counter().enabled()) return;
  saved_.push_back({tensor.version_counter(), version_of(tensor), source, index,
                    tensor.unsafe_storage().getWeakStorageImpl()});
}

void Tape::cut(at::TensorList staged) {
  for (const Exit& exit : exits_) {
    if (!exit.cast) redirect(*exit.from, exit.edge, exit.sink);
  }
  // A saved stand-in would keep its real input's history alive, and with it a leaf's node that
  // was made on the capture stream.
  for (const at::Tensor& input : staged) {
    if (input.requires_grad()) input.grad_fn()->next_edges()[0] = {};
  }
}

void Tape::forget_unsaved() {
  std::erase_if(saved_, [](const Saved& saved) { return saved.counter.unique(); });
}

std::vector<size_t> Tape::saved(Saved::Source source) const {
  std::vector<size_t> indices;
  for (const Saved& saved : saved_) {
    if (saved.source == source && !saved.storage.expired()) indices.push_back(saved.index);
  }
  return indices;
}

Tape::Stamps Tape::stamp(at::TensorList inputs, at::TensorList outputs) const {
  Stamps stamps;
  stamps.reserve(saved_.size());
  for (const Saved& saved : saved_) {
    c10::VariableVersion counter = saved.counter;
    if (saved.source == Saved::Source::Input || saved.source == Saved::Source::Output) {
      const at::TensorList tensors = saved.source == Saved::Source::Input ? inputs : outputs;
      counter = tensors[saved.index].unsafeGetTensorImpl()->version_counter();
    }
    stamps.push_back({counter, counter.enabled() ? counter.current_version() : 0});
  }
  return stamps;
}

bool Tape::unchanged(const Stamps& stamps) const {
  return std::ranges::equal(saved_, stamps, [](const Saved& saved, const Stamp& stamp) {
    return saved.source == Saved::Source::Written || drift(stamp) == 0;
  });
}

bool Tape::uses_rewritten(const Stamps& stamps, const Outside& used) const {
  for (size_t i = 0; i < saved_.size(); ++i) {
    if (saved_[i].source != Saved::Source::Written || drift(stamps[i]) == 0) continue;
    const auto same = [&](const OutsideStorage& it) { return it.storage == saved_[i].storage; };
    if (std::ranges::any_of(used.storages, same)) return true;
  }
  return false;
}

Tensors Tape::run(at::TensorList gradients, const Routes& routes, const Stamps& stamps) {
  // The tape remembers the versions of its capture, and every optimizer step has moved them on.
  // For the length of the pass they count from there. Counters may repeat, so all are read first.
  std::vector<std::tuple<c10::VariableVersion, uint32_t, uint32_t>> shifts;
  for (size_t i = 0; i < saved_.size(); ++i) {
    shifts.emplace_back(saved_[i].counter, saved_[i].counter.current_version(),
                        saved_[i].version + drift(stamps[i]));
  }
  for (auto& [counter, real, shown] : shifts) counter.set_version(shown);
  const auto restore = c10::make_scope_exit([&] {
    for (auto& [counter, real, shown] : shifts) counter.set_version(real);
  });

  autograd::edge_list ends;
  for (size_t i = 0; i < exits_.size(); ++i) {
    const Exit& exit = exits_[i];
    redirect(*exit.from, exit.edge,
             routes[i] == Route::Inside  ? cast_nodes_[*exit.cast]
             : routes[i] == Route::First ? exits_[exit.first].sink
                                         : exit.sink);
    if (routes[i] == Route::Own) ends.push_back(exit.sink);
  }
  Tensors found = differentiate(roots_, gradients, ends, false);
  Tensors all(exits_.size());
  for (size_t i = 0, next = 0; i < exits_.size(); ++i) {
    if (routes[i] == Route::Own) all[i] = std::move(found[next++]);
  }
  return all;
}

const std::vector<bool>& Tape::unreached(const std::vector<bool>& outputs) {
  const auto [known, fresh] = unreached_.try_emplace(outputs);
  if (!fresh) return known->second;
  autograd::edge_list roots;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i]) roots.push_back(roots_[i]);
  }
  std::unordered_set<const Node*> reached;
  walk(roots, [&](const Node& node) { return reached.insert(&node).second; });
  // A cast's uses come before it, and the last pass may have led them past it.
  for (const Exit& exit : exits_) {
    known->second.push_back(!reached.contains(exit.from));
    if (exit.cast && !known->second.back()) reached.insert(cast_nodes_[*exit.cast].function.get());
  }
  return known->second;
}

}  // namespace cudagraph_ext::detail
