#include "lanes.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <numeric>
#include <queue>

namespace cudagraph_ext::detail {
namespace {

constexpr double kForever = std::numeric_limits<double>::infinity();
constexpr double kInstant = 1e-6;

/// Runs of tasks without a fork or a join inside. Placing a run as a whole keeps it in one lane,
/// and weighs a fork against the whole branch, where its first task alone would not repay it.
struct Strands {
  std::vector<std::vector<uint32_t>> tasks;
  std::vector<double> costs;
  Dag dag;
};

Strands find_strands(const Dag& dag, const std::vector<double>& costs) {
  const auto waiters = successors(dag);
  std::vector<uint32_t> strand_of(dag.size());
  Strands strands;
  for (uint32_t task = 0; task < dag.size(); ++task) {
    if (dag[task].size() == 1 && waiters[dag[task][0]].size() == 1) {
      strand_of[task] = strand_of[dag[task][0]];
    } else {
      strand_of[task] = static_cast<uint32_t>(strands.tasks.size());
      strands.tasks.emplace_back();
      strands.costs.push_back(0);
      auto& waits = strands.dag.emplace_back();
      for (const uint32_t before : dag[task]) waits.push_back(strand_of[before]);
    }
    strands.tasks[strand_of[task]].push_back(task);
    strands.costs[strand_of[task]] += costs[task];
  }
  return strands;
}

struct Booking {
  uint32_t lane = 0;
  double start = 0;
  double finish = 0;
};

/// A place where a strand would fit.
struct Opening {
  Booking booking;
  size_t position = 0;
  double score = kForever;  ///< Lower is better.
  /// Idle time to its nearer neighbour. Estimates are rough, and a neighbour that is merely in the
  /// same lane still has to be waited for, so among equals the roomiest opening is best.
  double room = 0;

  [[nodiscard]] bool beats(const Opening& other) const {
    return score < other.score - kInstant || (score < other.score + kInstant && room > other.room);
  }
};

class Timetable {
 public:
  Timetable(const Strands& strands, const Tuning& tuning)
      : strands_(strands),
        cross_edge_(tuning.cross_edge_us),
        bookings_(strands.tasks.size()),
        lanes_(std::max(tuning.lanes, 1U)) {}

  /// All that `strand` waits for must have been booked.
  void book(uint32_t strand) {
    Opening best;
    for (uint32_t lane = 0; lane < lanes_.size(); ++lane) {
      if (const Opening opening = first_opening(strand, lane); opening.beats(best)) best = opening;
    }
    bookings_[strand] = best.booking;
    auto& lane = lanes_[best.booking.lane];
    lane.insert(lane.begin() + static_cast<ptrdiff_t>(best.position), strand);
  }

  [[nodiscard]] const Booking& booking(uint32_t strand) const { return bookings_[strand]; }

 private:
  [[nodiscard]] Opening first_opening(uint32_t strand, uint32_t lane) const {
    const auto& waits = strands_.dag[strand];
    // Whatever came before the first tasks ran in lane 0.
    bool at_home = waits.empty() && lane == 0;
    double start = waits.empty() && lane != 0 ? cross_edge_ : 0;
    for (const uint32_t before : waits) {
      const Booking& other = bookings_[before];
      at_home = at_home || other.lane == lane;
      start = std::max(start, other.finish + (other.lane == lane ? 0 : cross_edge_));
    }

    const double cost = strands_.costs[strand];
    const auto& booked = lanes_[lane];
    auto next = std::ranges::partition_point(
        booked, [&](uint32_t other) { return bookings_[other].finish <= start; });
    for (; next != booked.end() && bookings_[*next].start < start + cost; ++next) {
      start = bookings_[*next].finish;
    }

    double room = next == booked.end() ? kForever : bookings_[*next].start - (start + cost);
    if (next != booked.begin() && std::ranges::find(waits, *std::prev(next)) == waits.end()) {
      room = std::min(room, start - bookings_[*std::prev(next)].finish);
    }
    // A strand that leaves home will need an edge back too.
    return {.booking = {lane, start, start + cost},
            .position = static_cast<size_t>(next - booked.begin()),
            .score = start + (at_home ? 0 : cross_edge_),
            .room = room};
  }

  const Strands& strands_;
  double cross_edge_;
  std::vector<Booking> bookings_;
  std::vector<std::vector<uint32_t>> lanes_;  ///< Strands in order of time.
};

}  // namespace

Schedule pack_lanes(const Dag& dag, const std::vector<double>& costs, const Tuning& tuning) {
  const Strands strands = find_strands(dag, costs);
  const std::vector<double> remaining = time_to_end(strands.dag, strands.costs);
  std::vector<uint32_t> queue(strands.tasks.size());
  std::iota(queue.begin(), queue.end(), 0U);
  std::ranges::stable_sort(queue, {}, [&](uint32_t strand) { return -remaining[strand]; });

  Timetable timetable(strands, tuning);
  for (const uint32_t strand : queue) timetable.book(strand);

  std::ranges::stable_sort(queue, {}, [&](uint32_t s) { return timetable.booking(s).start; });
  Schedule schedule;
  schedule.lanes.resize(dag.size());
  std::vector<double> lane_ends(std::max(tuning.lanes, 1U), -kForever);
  for (const uint32_t strand : queue) {
    const Booking& booking = timetable.booking(strand);
    for (const uint32_t task : strands.tasks[strand]) {
      schedule.order.push_back(task);
      schedule.lanes[task] = booking.lane;
    }
    lane_ends[booking.lane] = booking.finish;
  }
  // What follows goes on in the lane that ends last, and joins the others.
  const auto last = std::ranges::max_element(lane_ends);
  *last -= tuning.cross_edge_us;
  schedule.duration = std::ranges::max(lane_ends) + tuning.cross_edge_us;
  return schedule;
}

Schedule scrambled_lane(const Dag& dag) {
  const auto waiters = successors(dag);
  std::vector<size_t> waiting(dag.size());
  std::priority_queue<uint32_t> ready;
  for (uint32_t task = 0; task < dag.size(); ++task) {
    waiting[task] = dag[task].size();
    if (waiting[task] == 0) ready.push(task);
  }
  Schedule schedule;
  schedule.lanes.resize(dag.size());
  while (!ready.empty()) {
    const uint32_t task = ready.top();
    ready.pop();
    schedule.order.push_back(task);
    for (const uint32_t waiter : waiters[task]) {
      if (--waiting[waiter] == 0) ready.push(waiter);
    }
  }
  return schedule;
}

}  // namespace cudagraph_ext::detail
