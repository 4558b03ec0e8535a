#include "report.h"

#include <algorithm>
#include <sstream>

namespace cudagraph_ext {
namespace {

using Row = std::vector<std::string>;

/// A name with a line break in it must not pass for another line of the report.
std::string one_line(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char c) { return c < ' '; }, ' ');
  return text;
}

std::string label(const std::string& module) { return module.empty() ? "(target)" : module; }

/// Rounded down, so that 100% is all.
std::string percent(double share) { return std::to_string(static_cast<int>(100 * share)) + "%"; }

void print_table(std::ostream& out, const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  out << '\n';
  for (const Row& row : rows) {
    out << '\n';
    for (size_t i = 0; i < row.size(); ++i) {
      out << "  " << one_line(row[i]);
      if (i + 1 < row.size()) out << std::string(widths[i] - row[i].size(), ' ');
    }
  }
}

}  // namespace

void Report::include(const Report& part, const std::string& path) {
  const auto within = [&](auto item) {
    item.module = item.module.empty() ? path : path + "." + item.module;
    return item;
  };
  calls += part.calls;
  replays += part.replays;
  std::ranges::transform(part.segments, std::back_inserter(segments), within);
  std::ranges::transform(part.reasons, std::back_inserter(reasons), within);
  std::ranges::stable_sort(reasons, std::greater(), &Reason::seconds);
  for (const std::string& note : part.notes) notes.push_back(path + ": " + note);
  seconds += part.seconds;
  seconds_in_graphs += part.seconds_in_graphs;
  memory_bytes += part.memory_bytes;
  node_count += part.node_count;
  launched_node_count += part.launched_node_count;
}

std::string Report::str() const {
  std::ostringstream out;
  out << one_line(name) << ": " << calls << " calls, " << replays << " replayed";
  if (calls > 0) out << ", " << percent(time_in_graphs()) << " of their time in graphs";
  if (node_count > 0) {
    out << "\n  Its graphs hold " << ((memory_bytes + (1 << 20) - 1) >> 20) << " MiB, and launch "
        << launched_node_count << " nodes for the " << node_count << " that were captured.";
  }
  if (!segments.empty()) {
    std::vector<Row> rows{{"segment", "graphs", "replays"}};
    for (const Segment& segment : segments) {
      rows.push_back(
          {label(segment.module), std::to_string(segment.graphs), std::to_string(segment.replays)});
    }
    print_table(out, rows);
  }
  if (!reasons.empty()) {
    std::vector<Row> rows{{"module", "location", "time", "why it is not replayed whole"}};
    for (const Reason& reason : reasons) {
      rows.push_back({label(reason.module), reason.location,
                      percent(seconds > 0 ? reason.seconds / seconds : 0),
                      "It " + reason.cause + "."});
      rows.push_back({"", "", "", reason.remedy});
    }
    print_table(out, rows);
  }
  if (!notes.empty()) out << '\n';
  for (const std::string& note : notes) out << "\n  " << one_line(note);
  return out.str();
}

}  // namespace cudagraph_ext
