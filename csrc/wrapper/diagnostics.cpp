#include "diagnostics.h"

#include <algorithm>

#include "../driver/error.h"
#include "time_account.h"

namespace cudagraph_ext::detail {
namespace {

/// A report is for people, and a long-running program must not grow one without end.
constexpr size_t kMaxLines = 256;

/// "the call reads ... in 'encoder' at train.py:12. Keep ..."
std::string sentence(const Reason& reason) {
  return "the call " + reason.cause + (reason.module.empty() ? "" : " in '" + reason.module + "'") +
         (reason.location.empty() ? "" : " at " + reason.location) + ". " + reason.remedy;
}

}  // namespace

void Diagnostics::raise_if_strict(const Reason& reason) const {
  if (strict_) throw CaptureError(subject() + " is strict, and " + sentence(reason));
}

// A module and the segment that it then becomes find the same line.
std::vector<Reason>::iterator Diagnostics::find(const Reason& reason) {
  return std::ranges::find_if(reasons_, [&](const Reason& known) {
    return known.location == reason.location && known.module == reason.module &&
           known.remedy == reason.remedy &&
           (!known.location.empty() || known.cause == reason.cause);
  });
}

void Diagnostics::charge(const Reason& reason, int64_t nanoseconds) {
  const std::lock_guard lock(mutex_);
  if (const auto known = find(reason); known != reasons_.end())
    known->seconds += seconds(nanoseconds);
}

void Diagnostics::explain(Frontend& frontend, const Reason& reason) {
  {
    const std::lock_guard lock(mutex_);
    if (find(reason) != reasons_.end()) return;
    if (reasons_.size() < kMaxLines) reasons_.push_back(reason);
    if (strict_ || warned_.size() >= kMaxLines || !warned_.insert(reason.cause).second) return;
  }
  frontend.warn(subject() + " falls back: " + sentence(reason));
}

void Diagnostics::note(const std::string& text) {
  const std::lock_guard lock(mutex_);
  if (notes_.size() < kMaxLines && std::ranges::count(notes_, text) == 0) notes_.push_back(text);
}

void Diagnostics::fill(Report& report) const {
  const std::lock_guard lock(mutex_);
  report.reasons = reasons_;
  report.notes = notes_;
}

void Diagnostics::clear() {
  const std::lock_guard lock(mutex_);
  reasons_.clear();
  notes_.clear();
}

}  // namespace cudagraph_ext::detail
