#pragma once

#include <c10/util/FunctionRef.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

namespace cudagraph_ext::detail {

/// What the language that makes a call knows about it. A monitor follows the call from its
/// construction to its destruction, which happen on the calling thread.
class Monitor {
 public:
  virtual ~Monitor() = default;

  /// The module that is running. Asked for every operator, on any thread, with no lock held.
  virtual std::string module() { return {}; }
  /// The user's "file:line" that is running. Asked only when something cannot be captured.
  virtual std::string location() { return {}; }
  /// Bracket each step of a backward pass, on the thread that runs it. They may nest.
  virtual void enter_backward() {}
  virtual void leave_backward() {}
  /// Whether all that the call has computed on the CPU so far follows from what guards see.
  virtual bool is_self_contained() { return false; }
  /// Whether the call can go on as in eager from a read at which its capture is left.
  virtual bool allows_checks() { return false; }
  /// For the number that this thread is reading: the least and the greatest with which the call
  /// would do the same, if that is known and they differ.
  virtual std::optional<std::pair<double, double>> range_of_read(double /*value*/, bool /*whole*/) {
    return std::nullopt;
  }
  /// How many of the language's functions have been entered so far.
  virtual size_t functions_run() { return 0; }
  /// Whether this process is known to be the only rank of its collectives.
  virtual bool is_only_rank() { return false; }

  /// Whether the call would not notice autocast's cache being off. Dynamo would compile again.
  virtual bool tolerates_uncached_casts() { return true; }
  /// Runs `work`, which may wait for another thread, without the language's interpreter lock.
  virtual void unlocked(c10::function_ref<void()> work) { work(); }
};

/// Makes the monitor of a graph that is captured by hand. Python installs its own at import;
/// without one, nodes have no module.
std::function<std::unique_ptr<Monitor>()>& monitor_factory();

}  // namespace cudagraph_ext::detail
