#pragma once

#include <memory>
#include <optional>

#include "../../policy/trims.h"
#include "../captured_call.h"

namespace cudagraph_ext::detail {

/// How one call's inputs are padded, and its results trimmed.
class Padding {
 public:
  /// One dimension of one input.
  struct Extension {
    size_t input = 0;
    int64_t dim = 0;
    size_t pad = 0;  ///< Its place in `sizes()`.
    double value = 0;
  };
  using Extensions = c10::SmallVector<Extension, 6>;

  /// `inputs` must outlive it. `sizes` has those of the pads alone.
  Padding(at::TensorList inputs, Extensions extensions, PaddedSizes sizes);

  [[nodiscard]] const PaddedSizes& sizes() const { return sizes_; }
  [[nodiscard]] bool pads(size_t input) const { return !shapes_[input].empty(); }
  /// Adds the inputs as the graph will see them.
  void add_to(Signature& signature) const;

  /// The inputs, with a new tensor for each that is padded. Gradients flow through those.
  [[nodiscard]] Tensors padded_inputs() const;
  /// The same, but only for those that a launch could not pad by itself.
  [[nodiscard]] Tensors inputs_for_launch() const;
  /// Turns a launch's copies of `given`, and of its results, into ones that pad and trim.
  void reshape(const CapturedCall& captured, at::TensorList given, Copies& gather, Copies& scatter);
  /// Gives the results of a call on `given` their unpadded shapes.
  void trim(Tensors& results, at::TensorList given) const;

  /// Set before a launch, to some that cover this call.
  std::shared_ptr<const Trims> trims;

 private:
  using Shape = c10::SmallVector<int64_t, 4>;

  [[nodiscard]] at::Tensor padded(size_t input) const;
  [[nodiscard]] std::optional<Box> box_for(size_t input) const;
  [[nodiscard]] Shape trimmed(size_t result, c10::IntArrayRef padded) const;

  at::TensorList inputs_;
  Extensions extensions_;
  PaddedSizes sizes_;
  c10::SmallVector<Shape, 4> shapes_;      ///< For each input; empty if it is not padded.
  c10::SmallVector<size_t, 4> compacted_;  ///< The results that the launch has trimmed.
};

/// The view of a tensor that has this shape and begins where it does.
at::Tensor leading_part(at::Tensor tensor, c10::IntArrayRef shape);

/// A call with padded inputs, in the place of the user's. A result that it is given, it trims and
/// passes on.
class PaddedCall final : public Call {
 public:
  PaddedCall(Call& call, const Padding& padding)
      : Call(call.frontend), call_(call), padding_(padding) {
    inputs = padding.padded_inputs();
    rules = call.rules;
    toggles = call.toggles;
    padded = true;
  }

  void run() override { call_.run_with(inputs); }
  void run_with(at::TensorList tensors) override { call_.run_with(tensors); }
  bool changed_arguments() override { return call_.changed_arguments(); }
  Result take_result(Watch& watch) override { return call_.take_result(watch); }
  void set_result(const ResultShape& shape, at::TensorList tensors) override {
    Tensors results(tensors.begin(), tensors.end());
    padding_.trim(results, inputs);
    call_.set_result(shape, results);
  }
  Tensors result_tensors(Watch& watch) override { return call_.result_tensors(watch); }
  Tensors peek_result() override { return call_.peek_result(); }
  std::shared_ptr<Watch> watch() override { return call_.watch(); }
  std::unique_ptr<EffectMonitor> make_monitor() override { return call_.make_monitor(); }
  std::shared_ptr<Call> keep() override { return call_.keep(); }
  Call& user_call() override { return call_; }

 private:
  Call& call_;
  const Padding& padding_;
};

}  // namespace cudagraph_ext::detail
