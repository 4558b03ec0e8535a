#include "tape.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <unordered_map>

#include "call.h"

namespace cudagraph_ext::detail {
namespace {

namespace autograd = torch::autograd;
using autograd::Edge;
using autograd::Node;

/// Beyond this many uses of an input, a gradient for each would cost too much memory.
constexpr size_t kMaxSeparateUses = 16;

struct Passage : Node {
  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    return std::move(gradients);
  }
};

Edge make_sink(const at::Tensor& like) {
  auto sink = compat::make_node<Passage>();
  sink->add_input_metadata(like);
  return {std::move(sink), 0};
}

/// Calls `visit` once for each node behind `roots`, and goes on behind it if that returns true.
template <class Visit>
void walk(const autograd::edge_list& roots, Visit visit) {
  std::unordered_set<Node*> seen;
  std::vector<Node*> open;
  const auto reach = [&](const autograd::edge_list& edges) {
    for (const Edge& edge : edges) {
      if (edge.is_valid() && seen.insert(edge.function.get()).second) {
        open.push_back(edge.function.get());
      }
    }
  };
  reach(roots);
  while (!open.empty()) {
    Node* node = open.back();
    open.pop_back();
    if (visit(*node)) reach(node->next_edges());
  }
}

/// The roots that are reached from another.
autograd::edge_list inner_roots(const autograd::edge_list& roots) {
  autograd::edge_list inner;
  if (roots.size() < 2) return inner;
  walk(roots, [&](const Node& node) {
    for (const Edge& edge : node.next_edges()) {
      if (std::ranges::count(roots, edge) > 0 && std::ranges::count(inner, edge) == 0)
        inner.push_back(edge);
    }
    return true;
  });
  return inner;
}

class HookFinder : public autograd::FunctionPreHook {
 public:
  HookFinder(Node& node, std::function<void()> notify) : node_(node), notify_(std::move(notify)) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    const auto* wanted = autograd::get_current_graph_task_exec_info();
    const bool asked_for =
        wanted != nullptr && wanted->contains(&node_) && wanted->at(&node_).captures_;
    const auto foreign = [](const auto& hook) {
      return dynamic_cast<HookFinder*>(hook.get()) == nullptr;
    };
    if (asked_for || !node_.retains_grad_hooks().empty() ||
        std::ranges::any_of(node_.tensor_pre_hooks(), foreign)) {
      notify_();
    }
    return gradients;
  }

 private:
  Node& node_;  ///< It owns this hook.
  std::function<void()> notify_;
};

uint32_t drift(const Tape::Stamps::value_type& stamp) {
  return stamp.first.enabled() ? stamp.first.current_version() - stamp.second : 0;
}

[[noreturn]] void refuse(std::string cause, std::string remedy) {
  throw Refusal{because(std::move(cause), std::move(remedy))};
}

}  // namespace

void connect(at::TensorList staged, at::TensorList real) {
  for (size_t i = 0; i < real.size(); ++i) {
    if (!real[i].requires_grad() || staged[i].requires_grad()) continue;
    auto passage = compat::make_node<Passage>();
    passage->add_next_edge(autograd::impl::gradient_edge(real[i]));
    passage->add_input_metadata(staged[i]);
    autograd::impl::set_gradient_edge(staged[i], {std::move(passage), 0});
  }
}

bool leads_to(const at::Tensor& tensor, const std::unordered_set<uint64_t>& spent) {
  bool found = false;
  walk({autograd::impl::gradient_edge(tensor)}, [&](const Node& node) {
    found |= spent.contains(node.sequence_nr());
    return !found;
  });
  return found;
}

void on_inner_hook(at::TensorList results, const std::function<void()>& notify) {
  autograd::edge_list roots;
  for (const at::Tensor& result : results) {
    if (result.grad_fn()) roots.push_back(autograd::impl::gradient_edge(result));
  }
  for (const Edge& edge : inner_roots(roots)) {
    edge.function->add_tensor_pre_hook(std::make_unique<HookFinder>(*edge.function, notify));
  }
}

Tape::Tape(at::TensorList outputs, std::vector<size_t> differentiable, at::TensorList staged,
           const Outside& outside, uint64_t first_sequence_number)
    : differentiable_(std::move(differentiable)) {
  for (const size_t index : differentiable_) {
    roots_.push_back(autograd::impl::gradient_edge(outputs[index]));
    note_saved(*outputs[index].unsafeGetTensorImpl(), Saved::Source::Output, index);
  }
  for (const Edge& edge : inner_roots(roots_)) {
    inner_outputs_.push_back(std::ranges::find(roots_, edge) - roots_.begin());
  }
  std::unordered_map<const Node*, size_t> input_of;
  for (size_t i = 0; i < staged.size(); ++i) {
    if (staged[i].requires_grad()) input_of.emplace(staged[i].grad_fn().get(), i);
    note_saved(*staged[i].unsafeGetTensorImpl(), Saved::Source::Input, i);
  }
  std::unordered_set<const c10::TensorImpl*> known;
  for (const OutsideTensor& guard : outside.tensors) {
    const c10::TensorImpl& tensor = *guard.tensor._unsafe_get_target();
    known.insert(&tensor);
    note_saved(
        tensor,
        version_of(tensor) == guard.version ? Saved::Source::Outside : Saved::Source::Written, 0);
  }
  const auto leaf_of = [](const Node* node) {
    return dynamic_cast<const autograd::AccumulateGrad*>(node);
  };

  std::vector<Crossing> found;
  std::unordered_map<const Node*, size_t> uses;
  walk(roots_, [&](Node& node) {
    if (input_of.contains(&node) || leaf_of(&node) != nullptr) return false;
    if (node.sequence_nr() < first_sequence_number) {
      refuse("uses a tensor that has autograd history from before the call",
             "Pass that tensor as an argument, or compute it inside the call.");
    }
    if (node.name() == "CompiledFunctionBackward") {
      refuse("is compiled and needs gradients",
             "Wrap the whole step, with its backward pass, instead of the compiled module.");
    }
    plain_ &= std::string_view(typeid(node).name()).find("generated") != std::string_view::npos ||
              node.name().ends_with("CopySlices") || node.name().ends_with("CopyBackwards");
    plain_ &=
        node.pre_hooks().empty() && node.post_hooks().empty() && node.tensor_pre_hooks().empty();
    for (size_t i = 0; i < node.num_outputs(); ++i) {
      const Node* next = node.next_edge(i).function.get();
      if (!input_of.contains(next) && leaf_of(next) == nullptr) continue;
      found.push_back({&node, i, 0});
      ++uses[next];
    }
    return true;
  });
  std::ranges::sort(found, {}, [](const Crossing& crossing) {
    return std::pair(~crossing.from->sequence_nr(), crossing.edge);
  });

  std::unordered_map<const Node*, size_t> shared_exit;
  for (Crossing crossing : found) {
    const Node* next = crossing.from->next_edge(crossing.edge).function.get();
    const auto* leaf = leaf_of(next);
    if (leaf != nullptr && !known.contains(leaf->variable.unsafeGetTensorImpl())) {
      refuse("makes a new tensor that requires gradients",
             "Make it outside the call, as a parameter or an argument.");
    }
    const bool separate = leaf == nullptr && uses[next] <= kMaxSeparateUses;
    crossing.exit =
        separate ? exits_.size() : shared_exit.emplace(next, exits_.size()).first->second;
    if (crossing.exit == exits_.size() && leaf != nullptr) {
      exits_.push_back(
          {{}, WeakTensor(leaf->variable.getIntrusivePtr()), make_sink(leaf->variable)});
    } else if (crossing.exit == exits_.size()) {
      exits_.push_back({input_of[next], {}, make_sink(staged[input_of[next]])});
    }
    crossings_.push_back(crossing);
  }
}

void Tape::note_saved(const c10::TensorImpl& tensor, Saved::Source source, size_t index) {
  if (!tensor.version_counter().enabled()) return;
  saved_.push_back({tensor.version_counter(), version_of(tensor), source, index});
}

void Tape::cut(at::TensorList staged) {
  for (const Crossing& crossing : std::exchange(crossings_, {})) {
    crossing.from->next_edges()[crossing.edge] = exits_[crossing.exit].sink;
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

Tape::Stamps Tape::stamp(at::TensorList inputs, at::TensorList outputs) const {
  Stamps stamps;
  stamps.reserve(saved_.size());
  for (const Saved& saved : saved_) {
    c10::VariableVersion counter(c10::VariableVersion::DISABLED);
    if (saved.source == Saved::Source::Outside) {
      counter = saved.counter;
    } else if (saved.source != Saved::Source::Written) {
      const at::TensorList tensors = saved.source == Saved::Source::Input ? inputs : outputs;
      counter = tensors[saved.index].unsafeGetTensorImpl()->version_counter();
    }
    stamps.emplace_back(counter, counter.enabled() ? counter.current_version() : 0);
  }
  return stamps;
}

bool Tape::unchanged(const Stamps& stamps) {
  return std::ranges::all_of(stamps, [](const auto& stamp) { return drift(stamp) == 0; });
}

Tensors Tape::run(at::TensorList gradients, const std::vector<bool>& needed,
                  const Stamps& stamps) const {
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
    if (needed[i]) ends.push_back(exits_[i].sink);
  }
  Tensors found = differentiate(roots_, gradients, ends, false);
  Tensors all(exits_.size());
  for (size_t i = 0, next = 0; i < exits_.size(); ++i) {
    if (needed[i]) all[i] = std::move(found[next++]);
  }
  return all;
}

Tensors differentiate(const autograd::edge_list& roots, at::TensorList gradients,
                      const autograd::edge_list& ends, bool create_graph) {
  autograd::edge_list given_roots;
  autograd::variable_list given;
  for (size_t i = 0; i < roots.size(); ++i) {
    if (!gradients[i].defined()) continue;
    given_roots.push_back(roots[i]);
    given.push_back(gradients[i]);
  }
  if (given.empty() || ends.empty()) return Tensors(ends.size());
  auto found = autograd::Engine::get_default_engine().execute(given_roots, given, true,
                                                              create_graph, false, ends);
  return {std::make_move_iterator(found.begin()), std::make_move_iterator(found.end())};
}

}  // namespace cudagraph_ext::detail
