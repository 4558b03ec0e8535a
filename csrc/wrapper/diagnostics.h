#pragma once

#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "../ir/printable.h"
#include "frontend.h"
#include "report.h"

namespace cudagraph_ext::detail {

/// What a wrapper has to tell its user. Threads may share it.
class Diagnostics {
 public:
  Diagnostics(const std::string& name, bool strict)
      : subject_(wrapper_called(name)), strict_(strict) {}

  /// Keeps a reason, and warns the first time that its cause comes up.
  void explain(Frontend& frontend, const Reason& reason);
  /// Adds to what a reason that it keeps has cost.
  void charge(const Reason& reason, int64_t nanoseconds);
  void raise_if_strict(const Reason& reason) const;
  void note(const std::string& text);

  void fill(Report& report) const;
  void clear();

  /// How a message about the wrapper starts.
  [[nodiscard]] const std::string& subject() const { return subject_; }

 private:
  std::vector<Reason>::iterator find(const Reason& reason);

  const std::string subject_;
  const bool strict_;
  mutable std::mutex mutex_;
  std::vector<Reason> reasons_;
  std::set<std::string> warned_;
  std::vector<std::string> notes_;
};

}  // namespace cudagraph_ext::detail
