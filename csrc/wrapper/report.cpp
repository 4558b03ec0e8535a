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

std::string Report::str() const {
  std::ostringstream out;
  out << one_line(name) << ": " << calls << " calls, " << replays << " replayed";
  if (!segments.empty()) {
    std::vector<Row> rows{{"segment", "graphs", "replays"}};
    for (const Segment& segment : segments) {
      rows.push_back(
          {label(segment.module), std::to_string(segment.graphs), std::to_string(segment.replays)});
    }
    print_table(out, rows);
  }
  if (!reasons.empty()) {
    std::vector<Row> rows{{"module", "location", "why it is not replayed whole"}};
    for (const Reason& reason : reasons) {
      rows.push_back({label(reason.module), reason.location, "It " + reason.cause + "."});
      rows.push_back({"", "", reason.remedy});
    }
    print_table(out, rows);
  }
  if (!notes.empty()) out << '\n';
  for (const std::string& note : notes) out << "\n  " << one_line(note);
  return out.str();
}

}  // namespace cudagraph_ext
