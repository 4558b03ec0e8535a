#include "diagnostics.h"

#include <algorithm>

#include "../driver/error.h"

namespace cudagraph_ext::detail {
namespace {

/// A report is for people, and a long-running program must not grow one without end.
constexpr size_t kMaxLines = 256;

template <class Line>
void add_once(std::vector<Line>& lines, const Line& line) {
  if (lines.size() < kMaxLines && std::ranges::find(lines, line) == lines.end()) {
    lines.push_back(line);
  }
}

/// "the call reads ... in 'encoder' at train.py:12. Keep ..."
std::string sentence(const Reason& reason) {
  return "the call " + reason.cause + (reason.module.empty() ? "" : " in '" + reason.module + "'") +
         (reason.location.empty() ? "" : " at " + reason.location) + ". " + reason.remedy;
}

}  // namespace

void Diagnostics::raise_if_strict(const Reason& reason) const {
  if (strict_) throw CaptureError(subject() + " is strict, and " + sentence(reason));
}

void Diagnostics::explain(Frontend& frontend, const Reason& reason) {
  {
    const std::lock_guard lock(mutex_);
    // A module and the segment that it then becomes find the same line.
    const auto same_line = std::ranges::find_if(reasons_, [&](const Reason& known) {
      return !known.location.empty() && known.location == reason.location &&
             known.module == reason.module && known.remedy == reason.remedy;
    });
    if (same_line != reasons_.end()) return;
    add_once(reasons_, reason);
    if (strict_ || warned_.size() >= kMaxLines || !warned_.insert(reason.cause).second) return;
  }
  frontend.warn(subject() + " falls back: " + sentence(reason));
}

void Diagnostics::note(const std::string& text) {
  const std::lock_guard lock(mutex_);
  add_once(notes_, text);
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
