#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Stream.h>

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "../ir/instruction.h"
#include "extension_log.h"
#include "outside.h"
#include "read.h"
#include "reason.h"
#include "weight_casts.h"

namespace cudagraph_ext::detail {

struct OperatorFacts;

/// The module that was running when autograd reached each sequence number.
using ModulesBySequence = std::map<uint64_t, std::string>;

/// The module of the forward operator that made an autograd node.
inline std::string module_at(const ModulesBySequence& modules, uint64_t sequence_number) {
  const auto after = modules.upper_bound(sequence_number);
  return after == modules.begin() ? "" : std::prev(after)->second;
}

/// Storage that operators allocated, in order, with autograd's sequence number when each began.
using Births = std::vector<std::pair<uint64_t, WeakStorage>>;

/// A parameter, as wide as an address, of a kernel outside any operator.
struct KernelPointer {
  uintptr_t address = 0;
  bool seen_launched = false;  ///< The monitor saw the function that launched the kernel.
};

/// What a call did.
struct Trace {
  /// In a capture every node is in one of these. Those without a name hold what no operator
  /// launched.
  std::vector<Instruction> instructions;
  /// The operators outside backward passes, with their shapes and scalar arguments.
  uint64_t fingerprint = 0;
  std::unordered_set<uint64_t> operators;  ///< The hashes of their names.
  uint64_t constants = 0;                  ///< A hash of the constants that it uploaded.
  size_t launches = 0;                     ///< Operators that did work on a GPU.
  size_t fft_plans = 0;                    ///< At most this many of cuFFT's plans were used.
  std::optional<c10::DeviceIndex> device;
  std::optional<Reason> objection;  ///< The first.
  bool several_devices = false;
  bool ran_backward = false;
  bool rnn_dropout = false;
  bool foreign = false;   ///< It ran an extension's code, which may launch on any stream.
  bool launched = false;  ///< It launched a kernel outside any operator.
  bool drew = false;      ///< It ran an operator that may draw random numbers.
  std::vector<at::Generator> generators;  ///< Those that operators were given.
  ExtensionLog extension_log;             ///< Only outside a capture.
  /// A function that an extension has called, and that is not known to be repeatable.
  std::atomic<const char*> outside_call = nullptr;
  /// The relative rounding of its coarsest arithmetic on the GPU, if that is worse than a float's.
  double rounding = 0;
  std::unordered_set<c10::Stream> streams;  ///< Those that it recorded or awaited an event on.
  /// For each wrapper that it called, whether that has disabled nodes.
  std::vector<std::shared_ptr<const std::atomic<bool>>> inner_toggles;
  std::unordered_set<uint64_t> spent_nodes;  ///< Autograd nodes that a backward pass has freed.
  ModulesBySequence modules;
  std::vector<Read> reads;
  std::vector<OutsideStorage> undone;  ///< What it wrote before the last of those.

  // Only in a capture.
  Births births;
  std::unordered_set<const OperatorFacts*> dispatched;  ///< Inner operators too.
  std::vector<KernelPointer> pointers;
  std::optional<WeightCasts> casts;  ///< With `CastMode::Private`.
};

}  // namespace cudagraph_ext::detail
