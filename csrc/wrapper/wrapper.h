#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "../graph/graph.h"
#include "call.h"
#include "graphed_options.h"
#include "report.h"

namespace cudagraph_ext::detail {

struct WrapperContext;
class CallCache;

/// The engine behind every frontend: it makes a call, by a replay where it can. Threads may share
/// it.
class Wrapper {
 public:
  /// `origin` is the "file:line" that made it, for reasons that have no line of their own.
  explicit Wrapper(GraphedOptions options, std::string origin = "");
  ~Wrapper();
  Wrapper(const Wrapper&) = delete;
  Wrapper& operator=(const Wrapper&) = delete;

  void call(Call& call);

  /// A cache for a part of the target, which the frontend calls from `run_segments`.
  [[nodiscard]] std::shared_ptr<CallCache> add_segment(std::string module);
  void call_segment(CallCache& cache, Call& call);
  /// Whether the frontend should send a segment's next calls to `call_segment`.
  [[nodiscard]] bool is_worth_intercepting(CallCache& segment);

  [[nodiscard]] std::vector<std::shared_ptr<Graph>> graphs() const;
  [[nodiscard]] Report explain() const;
  /// Keeps replaying and captures nothing new, until `reset`.
  void freeze();
  /// Waits for the work on other threads, so that its graphs have their final form.
  void settle();
  /// Drops all graphs and what was learnt. The counts of calls and replays stay.
  void reset();
  [[nodiscard]] const GraphedOptions& options() const;
  [[nodiscard]] const WrapperRules& rules() const;
  /// Whether any of its operators is disabled.
  [[nodiscard]] bool toggled() const;
  [[nodiscard]] int64_t calls() const;

 private:
  /// What a call's time went into: a replay, or else eager code for a cause that may be known.
  struct Spent {
    std::optional<int64_t> gpu_time{};
    std::shared_ptr<const Reason> cause{};
  };

  Spent serve(CallCache& cache, Call& call);
  [[nodiscard]] std::vector<std::shared_ptr<CallCache>> caches() const;

  const std::string origin_;
  std::shared_ptr<WrapperContext> context_;
  std::shared_ptr<CallCache> root_;
  mutable std::mutex mutex_;
  std::vector<std::weak_ptr<CallCache>> segments_;
  std::atomic<int64_t> replays_ = 0;
};

}  // namespace cudagraph_ext::detail
