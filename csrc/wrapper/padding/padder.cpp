#include "padder.h"

#include <algorithm>
#include <cmath>

#include "../../policy/sizes.h"

namespace cudagraph_ext::detail {
namespace {

/// A string among the arguments may make every call one of a new kind.
constexpr size_t kMostKinds = 4096;

/// A padded copy would not see what is written through another input.
bool shares_memory(const Padding& padding, at::TensorList inputs) {
  const auto aliases = find_aliases(inputs);
  for (size_t input = 0; input < inputs.size(); ++input) {
    if (padding.pads(input) != padding.pads(aliases[input].leader)) return true;
  }
  return false;
}

}  // namespace

void Padder::refuse(const Pad::Argument& argument, const std::string& cause) const {
  throw std::invalid_argument(diagnostics_.subject() + " cannot pad the argument " +
                              argument.str() + ": " + cause + ".");
}

std::shared_ptr<const Padder::Targets> Padder::targets_of(Call& call) {
  std::unique_lock lock(mutex_);
  const auto known = targets_.find(call.signature.shape_group());
  if (known != targets_.end()) return known->second;
  lock.unlock();
  const std::vector<Argument> given = call.arguments();
  auto targets = std::make_shared<Targets>();
  for (const Pad& pad : pads_) {
    std::vector<Target>& found = targets->emplace_back();
    for (const Pad::Argument& wanted : pad.arguments) {
      const auto argument = std::ranges::find_if(given, [&](const Argument& it) {
        return wanted.name ? it.name == *wanted.name : it.position == wanted.position;
      });
      if (argument == given.end()) continue;
      if (!argument->type.empty()) refuse(wanted, "it is a " + argument->type + ", not a tensor");
      if (argument->input) found.push_back({&wanted, *argument->input});
    }
    if (found.empty()) {
      diagnostics_.note("Some calls pass none of the arguments of the Pad for " +
                        pad.arguments[0].str() + ".");
    }
  }
  lock.lock();
  if (targets_.size() >= kMostKinds) targets_.clear();
  return targets_[call.signature.shape_group()] = std::move(targets);
}

Padding::Extension Padder::extend(const Call& call, const Pad& pad, const Target& target,
                                  size_t place) const {
  const at::Tensor& tensor = call.inputs[target.input];
  const int64_t rank = tensor.dim();
  if (pad.dim < -rank || pad.dim >= rank) {
    refuse(*target.argument,
           c10::str("dim=", pad.dim, " is out of range for its shape ", tensor.sizes()));
  }
  const double value = target.argument->value;
  if (value != std::trunc(value) && c10::isIntegralType(tensor.scalar_type(), true)) {
    refuse(*target.argument, c10::str("its dtype ", c10::getDtypeNames(tensor.scalar_type()).first,
                                      " cannot hold the value ", value));
  }
  return {target.input, pad.dim < 0 ? pad.dim + rank : pad.dim, place, value};
}

std::optional<Padding> Padder::plan(Call& call) {
  const auto targets = targets_of(call);
  Padding::Extensions extensions;
  PaddedSizes sizes;
  bool applies = true;
  for (size_t pad = 0; pad < pads_.size(); ++pad) {
    std::optional<int64_t> size;
    for (const Target& target : (*targets)[pad]) {
      const Padding::Extension next = extend(call, pads_[pad], target, sizes.pads);
      if (std::ranges::any_of(extensions, [&](const Padding::Extension& it) {
            return it.input == next.input && it.dim == next.dim;
          })) {
        refuse(*target.argument, c10::str("dimension ", next.dim, " is padded twice"));
      }
      extensions.push_back(next);
      const at::Tensor& tensor = call.inputs[next.input];
      applies &= tensor.is_cuda() && tensor.numel() > 0;
      if (size.value_or(tensor.size(next.dim)) != tensor.size(next.dim)) {
        diagnostics_.note("Calls in which the arguments of one Pad differ in size are not padded.");
        applies = false;
      }
      size = tensor.size(next.dim);
    }
    if (!size || !applies) continue;
    const auto padded = padded_size(*size, pads_[pad].sizes);
    applies = padded.has_value();
    sizes.given.push_back(*size);
    sizes.padded.push_back(padded.value_or(0));
    ++sizes.pads;
  }
  if (!applies || extensions.empty()) return std::nullopt;
  Padding padding(call.inputs, std::move(extensions), std::move(sizes));
  if (shares_memory(padding, call.inputs)) return std::nullopt;
  return padding;
}

bool Padder::is_excluded(const Signature& padded) {
  const std::lock_guard lock(mutex_);
  return excluded_.contains(padded.shape_group()) || excluded_.contains(padded.hash());
}

void Padder::exclude(const Signature& padded) {
  const std::lock_guard lock(mutex_);
  excluded_.insert(padded.hash());
}

void Padder::exclude_shape_group(const Signature& padded) {
  const std::lock_guard lock(mutex_);
  excluded_.insert(padded.shape_group());
}

void Padder::clear() {
  const std::lock_guard lock(mutex_);
  targets_.clear();
  excluded_.clear();
}

}  // namespace cudagraph_ext::detail
