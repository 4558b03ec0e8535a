#pragma once

#include <cstdint>

namespace cudagraph_ext::detail {

// A family is the signatures of one shape group under one state of the model. These decide how far
// it is trusted, and when its graphs are forgotten. Time is counted in calls of the shape group.

/// A signature that has not come for so many calls of its wrapper loses its place.
constexpr int64_t kLongestAbsence = int64_t{1} << 16;

struct FamilyHistory {
  int64_t number = 0;  ///< Its place among the states that its group has met, from 1.
  int64_t last_use = 0;
  bool came_back = false;
  int captures = 0;
  int surprises = 0;  ///< Members that did not do what its precedent had led to expect.
  bool wary = false;  ///< A member's capture has failed in a way that must not be risked again.
};

/// The states that one shape group has met.
struct StateLog {
  int64_t calls = 0;
  int64_t states = 0;
  int64_t latest = 0;
};

/// Notes a call in a family's state. Returns true the first time that it comes back to it.
bool visit(StateLog& log, FamilyHistory& family);

/// Whether a member may be captured with no observed call of its own. The first never is: only it
/// can show that two calls with one signature do exactly the same.
bool vouches(const FamilyHistory& family);

/// Whether a graph is for a state that is unlikely to come back, as an annealed rate is not. One
/// with a pool of its own costs far more to keep.
bool is_forgotten(const StateLog& log, const FamilyHistory& family, bool has_own_pool);

}  // namespace cudagraph_ext::detail
