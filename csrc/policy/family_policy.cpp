#include "family_policy.h"

#include <utility>

namespace cudagraph_ext::detail {
namespace {

constexpr int kFreeSurprises = 4;
/// Of the states that have never come back, so many of the latest keep their graphs for a while.
constexpr int64_t kKeptStates = 16;
constexpr int64_t kKeptStatesWithOwnPools = 2;
constexpr int64_t kFirstAbsence = 256;

}  // namespace

bool visit(StateLog& log, FamilyHistory& family) {
  const bool is_new = family.number == 0;
  if (is_new) family.number = ++log.states;
  family.last_use = log.calls;
  const bool switches = std::exchange(log.latest, family.number) != family.number;
  return switches && !is_new && !std::exchange(family.came_back, true);
}

bool vouches(const FamilyHistory& family) {
  return family.captures > 0 && !family.wary &&
         family.surprises < kFreeSurprises + family.captures / 2;
}

bool is_forgotten(const StateLog& log, const FamilyHistory& family, bool has_own_pool) {
  if (family.number == log.latest) return false;
  const int64_t absence = log.calls - family.last_use;
  if (family.came_back) return absence > kLongestAbsence;
  return absence > kFirstAbsence ||
         log.states - family.number >= (has_own_pool ? kKeptStatesWithOwnPools : kKeptStates);
}

}  // namespace cudagraph_ext::detail
