#pragma once

#include <atomic>
#include <memory>

#include "../graph/options.h"
#include "../graph/wrapper_rules.h"
#include "../policy/cache_policy.h"
#include "cache/graph_memory.h"
#include "call.h"
#include "diagnostics.h"
#include "graphed_options.h"
#include "padding/padder.h"
#include "time_account.h"

namespace cudagraph_ext::detail {

/// What a wrapper's target, segments and autograd nodes share. The nodes may outlive the wrapper.
struct WrapperContext {
  explicit WrapperContext(GraphedOptions given) : options(std::move(given)) {}

  [[nodiscard]] bool may_capture() const {
    return !frozen && current_options().enable_stream_capture;
  }

  [[nodiscard]] Limits limits(bool is_segment) const {
    return {options.warmup, options.max_graphs, options.strict, is_segment, may_capture()};
  }

  /// Says why a call, or a part of it, is in no graph.
  void explain(Call& call, const Reason& reason) {
    rules->note_fallback();
    diagnostics.explain(call.frontend, reason);
  }

  const GraphedOptions options;
  const std::string name = options.name.value_or("graphed");
  const std::shared_ptr<WrapperRules> rules = WrapperRules::make(name, options.attributes);
  Diagnostics diagnostics{name, options.strict};
  GraphMemory memory{options.max_memory};
  Padder padder{options.pad, diagnostics};
  TimeAccount time;
  std::atomic<int64_t> calls = 0;
  std::atomic<bool> frozen = false;
};

}  // namespace cudagraph_ext::detail
