#include "recorder.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>

#include "../graph/disposal.h"

namespace cudagraph_ext::detail {
namespace {

/// An error's own words, without the stack that may follow them.
std::string first_line(const std::exception& error) {
  const std::string_view text = error.what();
  return std::string(text.substr(0, text.find('\n')));
}

Reason uncapturable(const std::string& detail) {
  return because("does something that CUDA cannot capture (" + detail + ")",
                 "Keep that step outside the wrapped call.");
}

void copy_now(const Copies& copies) {
  for (const Copy& copy : copies) {
    check(copy_on(c10::cuda::getCurrentCUDAStream(), copy), "copy an input");
  }
}

/// Whether some node may write memory that the trace does not know it to.
bool is_opaque(const Recording& recording) {
  size_t understood = 0;
  for (const Operator& record : recording.operators) {
    if (record.understood) understood += record.end_node - record.first_node;
  }
  return understood != recording.nodes.size();
}

class Recorder {
 public:
  Recorder(Call& call, const Observation& seen, Ledger& ledger, RecorderSettings settings)
      : call_(call),
        seen_(seen),
        ledger_(ledger),
        settings_(std::move(settings)),
        backward_(settings_.forward_modules != nullptr),
        inputs_(call.inputs) {}

  Recorded run(CaptureTurn turn) {
    try {
      begin(std::move(turn));
    } catch (const std::exception& error) {
      return repeat(uncapturable(first_line(error)));
    }
    const InputState before(staged_);
    try {
      call_.run_with(staged_);
      follower_->finish();
    } catch (const std::exception& error) {
      follower_->finish();
      if (is_capture_fault(error) || !leave()) {
        return repeat(objection().value_or(uncapturable(first_line(error))));
      }
      throw;
    }
    out_.ran_code = follower_->ran_code();
    try {
      if (auto reason = inspect(before)) throw Refusal{*std::move(reason)};
      // It may have told the stand-ins from the real inputs. Nothing that is watched has changed,
      // so a second run goes unnoticed.
      if (strayed_) return repeat(std::nullopt);
      plan();
    } catch (const Refusal& refusal) {
      if (!leave()) return repeat(refusal.reason);
      if (c10::GradMode::is_enabled()) settings_.pool->keep_stream();
      return {nullptr, {}, {}, refusal.reason};
    }
    return conclude();
  }

 private:
  Tracer& tracer() { return capture_->tracer(); }
  std::optional<Reason> objection() { return capture_ ? tracer().trace().objection : std::nullopt; }

  void begin(CaptureTurn turn) {
    const std::vector<at::Tensor> watched =
        backward_ ? std::vector<at::Tensor>() : seen_.watch->tensors();
    follower_ = call_.follow();
    const auto copy_in = [this] {
      Copies copies;
      inputs_.gather(call_.inputs, copies);
      copy_now(copies);
    };
    const CaptureSettings settings{settings_.pool,   CaptureMode::RELAXED,
                                   settings_.stream, settings_.for_overlap,
                                   copy_in,          seen_.reuses_weights};
    call_.unlocked([&] { capture_.emplace(std::move(turn), settings, follower_.get()); });
    follower_->on_objection = [this](Reason reason) { tracer().object(std::move(reason)); };
    tracer().on_backward_node = settings_.on_backward_node;
    if (backward_) tracer().trace().modules = *settings_.forward_modules;
    for (const at::Tensor& tensor : watched) {
      if (is_plain(*tensor.unsafeGetTensorImpl())) tracer().footprint().use(tensor, false, nullptr);
    }
    gradients_ = Gradients(seen_.leaves, tracer().footprint());
    for (const OutsideStorage& guard : seen_.written) {
      if (!seen_.needs_tape || guard.storage.expired()) continue;
      const c10::Storage& backup = backup_storage_.emplace_back(allocate_storage(guard.bytes));
      backups_.push_back(
          {storage_data(*guard.storage._unsafe_get_target()), backup.mutable_data(), guard.bytes});
    }
    staged_ = inputs_.stage(call_.inputs, tracer().footprint());
    first_sequence_number_ = at::sequence_number::peek();
    connect(staged_, call_.inputs);
  }

  /// Whether the eager call would not have raised this. Memory that torch has cached is of no use
  /// to a capture, so running out may be one, but is worth a second run only if none is noticed.
  bool is_capture_fault(const std::exception& error) {
    if (capture_->left()) return false;
    const bool out_of_memory = first_line(error).find("out of memory") != std::string::npos;
    return blames_capture(error.what()) ||
           (out_of_memory && seen_.watch->check(call_.door()) == Match::Holds);
  }

  /// Launches what was recorded, for this call alone, and hands changed inputs back.
  bool leave() {
    call_.unlocked([&] { capture_->leave(); });
    if (!capture_->left()) return false;
    inputs_.settle(staged_, tracer().footprint(), true);
    Copies copies;
    inputs_.scatter(call_.inputs, copies);
    copy_now(copies);
    inputs_.bump_versions(call_.inputs);
    return true;
  }

  /// Nothing that was recorded has run, so the call is made again without a capture.
  Recorded repeat(std::optional<Reason> reason) {
    if (follower_) follower_->finish();
    staged_.clear();
    backup_storage_.clear();
    out_ = {};
    gradients_.rewind();
    if (capture_ && tracer().allocations().live_count() > 0) settings_.pool->retire();
    capture_.reset();
    call_.run();
    return {nullptr, {}, {}, std::move(reason), true};
  }

  std::optional<Reason> inspect(const InputState& before) {
    if (auto reason = objection()) return reason;
    if (seen_.watch->check(call_.door()) != Match::Holds) return changed_state(*seen_.watch);
    if (auto reason = audit(call_, staged_, before, tracer())) return reason;
    if (!tracer().footprint().outside().holds()) {
      return because("changes the storage or requires_grad of a tensor that it holds",
                     "Change it outside the call.");
    }
    const uint64_t constants = tracer().trace().constants;
    if (constants != 0 && seen_.constants.value_or(constants) != constants) {
      return upload_reason(" that differs from call to call");
    }
    const bool same = !seen_.fingerprint || *seen_.fingerprint == tracer().trace().fingerprint;
    if (!same && seen_.asked_if_capturing) {
      ledger_.note(
          "The call asks whether it is being captured and then takes another path. "
          "Replays give that path's results.");
    }
    strayed_ = !same && !seen_.asked_if_capturing;
    out_.once =
        follower_->disturbed() || (!seen_.asked_if_capturing && follower_->found_new_code());
    return std::nullopt;
  }

  /// Works out how to hand over the result, while the capture can still be left.
  void plan() {
    Tensors tensors = call_.result_tensors(*seen_.watch);
    const size_t result_count = tensors.size();
    gradients_.settle(tracer().footprint(),
                      tracer().trace().ran_backward || seen_.watch->reads_gradients(), tensors);
    for (const at::Tensor& tensor : tensors) {
      if (!tensor.defined() || is_plain(*tensor.unsafeGetTensorImpl())) continue;
      throw Refusal{because("leaves a sparse gradient", "Use dense gradients (sparse=False).")};
    }
    auto program = std::make_shared<Program>(
        inputs_,
        Outputs(tensors, backward_ ? 0 : result_count, staged_, inputs_, tracer(), backward_));
    std::vector<size_t> differentiable;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor& tensor = tensors[i];
      if (!tensor.defined() || !tensor.requires_grad() || program->outputs.is_passed_through(i)) {
        continue;
      }
      if (!program->outputs.is_new(i) || i >= result_count || tensor.is_leaf()) {
        throw Refusal{because("returns a view of an input or a parameter that requires gradients",
                              "Take the view outside the call, or return a clone.")};
      }
      (leads_to(tensor, tracer().trace().spent_nodes) ? program->spent : differentiable)
          .push_back(i);
    }
    if (!differentiable.empty()) {
      out_.tape.emplace(tensors, std::move(differentiable), staged_, tracer().footprint().outside(),
                        first_sequence_number_);
    }
    program->result_count = result_count;
    program->rnn_dropout = tracer().trace().rnn_dropout;
    out_.program = std::move(program);
  }

  Recorded conclude() {
    Program& program = *out_.program;
    std::shared_ptr<Recording> recording;
    try {
      recording.reset(new Recording(capture_->finish()), [](const Recording* done) {
        dispose(done->pool, std::shared_ptr<const Recording>(done));
      });
    } catch (const CaptureError& error) {
      return repeat(uncapturable(first_line(error)));
    }
    program.inputs.settle(staged_, tracer().footprint(), is_opaque(*recording));
    recording->results = program.outputs.reads();
    if (out_.tape) out_.tape->cut(staged_);
    // A tape shows its own versions while it runs, so their difference says nothing.
    if (!backward_) program.learn_versions(*recording);
    program.learn_writes(*recording);
    if (program.entangled(call_.inputs)) {
      return repeat(because("is given a tensor that it also holds, and changes it in place",
                            "Pass a clone, or use the tensor through one name only."));
    }
    program.shape = call_.take_result(*seen_.watch).shape;
    gradients_.rewind();
    staged_.clear();
    if (out_.tape) {
      out_.tape->forget_unsaved();
    } else if (leaks()) {
      settings_.pool->retire();
      out_.reason = because("keeps a tensor that it made",
                            "Return the tensor, or copy it into one that exists before the call.");
    }
    out_.modules = std::move(tracer().trace().modules);
    out_.births = std::move(tracer().trace().births);
    capture_.reset();

    program.backups = std::move(backups_);
    program.backup_storage = std::move(backup_storage_);
    try {
      adopt(program, std::move(recording));
    } catch (const std::invalid_argument&) {
      throw;
    } catch (const std::exception& error) {
      gradients_ = {};
      return repeat(uncapturable(first_line(error)));
    }
    program.gradients = std::move(gradients_);
    return std::move(out_);
  }

  bool leaks() {
    const auto alive = [&] {
      return tracer().allocations().live_count() > backup_storage_.size() ||
             out_.program->outputs.on_loan();
    };
    if (alive()) call_.collect();
    return alive();
  }

  void adopt(Program& program, std::shared_ptr<const Recording> recording) {
    const c10::cuda::CUDAGuard device(settings_.pool->device());
    Copies gather(program.backups.begin(), program.backups.end());
    Copies scatter;
    program.inputs.gather(call_.inputs, gather);
    program.inputs.scatter(call_.inputs, scatter);
    const auto placeholders = program.outputs.allocate(scatter);
    const GraphedOptions& options = ledger_.options;
    const std::string name = ledger_.name() +
                             (settings_.module.empty() ? "" : "." + settings_.module) +
                             (backward_ ? ".backward" : "");
    const bool kept = !out_.once && !out_.reason;
    call_.unlocked([&] {
      program.graph = Engine::adopt(name, std::move(recording), gather, scatter,
                                    kept && options.optimize, options.attributes);
    });
    if (kept) ledger_.enter(settings_.module, program.graph);
  }

  Call& call_;
  const Observation& seen_;
  Ledger& ledger_;
  RecorderSettings settings_;
  bool backward_;
  Inputs inputs_;
  std::unique_ptr<Follower> follower_;
  std::optional<Capture> capture_;
  Gradients gradients_;
  Tensors staged_;
  std::vector<Copy> backups_;
  std::vector<c10::Storage> backup_storage_;
  uint64_t first_sequence_number_ = 0;
  bool strayed_ = false;
  Recorded out_;
};

}  // namespace

Recorded record(Call& call, const Observation& seen, Ledger& ledger, CaptureTurn turn,
                RecorderSettings settings) {
  return Recorder(call, seen, ledger, std::move(settings)).run(std::move(turn));
}

}  // namespace cudagraph_ext::detail
