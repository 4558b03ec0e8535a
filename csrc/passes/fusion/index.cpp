#include "index.h"

#include <numeric>

namespace cudagraph_ext::detail {
namespace {

void add_term(Index& index, const Digit& digit, int64_t factor) {
  if (digit.extent > 1 && factor != 0) index.terms[digit] += factor;
}

/// Takes a factor of all its terms out of an index, and returns what the constant leaves over.
int64_t factor_out(Index& index, int64_t factor) {
  for (auto& term : index.terms) term.second /= factor;
  const int64_t rest = (index.constant % factor + factor) % factor;
  index.constant = (index.constant - rest) / factor;
  return rest;
}

}  // namespace

int64_t Index::highest() const {
  int64_t sum = constant;
  for (const auto& [digit, factor] : terms) sum += factor * (digit.extent - 1);
  return sum;
}

int64_t Index::common_factor(int64_t number) const {
  for (const auto& term : terms) number = std::gcd(number, term.second);
  return number;
}

uint32_t Indexer::add_variable(int64_t extent) {
  variables_.push_back({extent});
  return static_cast<uint32_t>(variables_.size() - 1);
}

uint32_t Indexer::define(Variable variable) {
  const auto [entry, is_new] = defined_.try_emplace(variable, variables_.size());
  if (is_new) variables_.push_back(std::move(variable));
  return entry->second;
}

Index Indexer::whole(uint32_t variable) const {
  Index index;
  add_term(index, {variable, 1, variables_[variable].extent}, 1);
  return index;
}

/// Joins two neighbouring digits, or spells out a variable whose digits have all been joined.
bool Indexer::simplify_once(Index& index) const {
  for (const auto& term : index.terms) {
    const auto [low, factor] = term;  // It may be erased.
    const Variable& variable = variables_[low.variable];
    if (low.divisor == 1 && low.extent >= variable.extent && variable.definition &&
        !variable.clamped) {
      index.terms.erase(low);
      index = add(std::move(index), *variable.definition, factor);
      return true;
    }
    for (const auto& [high, high_factor] : index.terms) {
      if (high.variable != low.variable || high.divisor != low.divisor * low.extent ||
          high_factor != factor * low.extent) {
        continue;
      }
      const int64_t most = (variable.extent + low.divisor - 1) / low.divisor;
      const Digit joined{low.variable, low.divisor, std::min(low.extent * high.extent, most)};
      index.terms.erase(Digit(high));
      index.terms.erase(low);
      add_term(index, joined, factor);
      return true;
    }
  }
  return false;
}

Index Indexer::add(Index sum, const Index& more, int64_t factor) const {
  sum.constant += factor * more.constant;
  for (const auto& [digit, own] : more.terms) add_term(sum, digit, own * factor);
  while (simplify_once(sum)) continue;
  return sum;
}

std::pair<Index, Index> Indexer::divide(const Index& index, int64_t divisor) {
  Index quotient{.constant = index.constant / divisor};
  Index remainder{.constant = index.constant % divisor};
  for (const auto& [digit, factor] : index.terms) {
    const int64_t low = divisor / factor;
    const bool is_top = digit.divisor * digit.extent >= variables_[digit.variable].extent;
    if (factor % divisor == 0) {
      add_term(quotient, digit, factor / divisor);
    } else if (divisor % factor == 0 && digit.extent > low && (is_top || digit.extent % low == 0)) {
      add_term(remainder, {digit.variable, digit.divisor, low}, factor);
      add_term(quotient, {digit.variable, digit.divisor * low, (digit.extent + low - 1) / low}, 1);
    } else {
      add_term(remainder, digit, factor);
    }
  }
  if (remainder.highest() < divisor) return {add({}, quotient), add({}, remainder)};

  // A common factor stays outside, so that neighbouring elements share the division.
  const int64_t factor = remainder.common_factor(divisor);
  Index rest{.constant = factor_out(remainder, factor)};
  const int64_t extent = remainder.highest() + 1;
  const int64_t low = divisor / factor;
  const uint32_t variable = define({extent, std::move(remainder)});
  add_term(quotient, {variable, low, (extent + low - 1) / low}, 1);
  add_term(rest, {variable, 1, low}, factor);
  return {add({}, quotient), rest};
}

Indexer::Clamped Indexer::clamp(const Index& index, int64_t extent) {
  if (index.constant >= 0 && index.highest() < extent) return {index};
  if (index.constant >= extent || index.highest() < 0) return {{}, true};
  const int64_t factor = index.common_factor(extent);
  Index coarse = index;
  const int64_t rest = factor_out(coarse, factor);
  const uint32_t variable = define({extent / factor, coarse, true});
  return {add({.constant = rest}, whole(variable), factor), false, {{coarse, extent / factor}}};
}

}  // namespace cudagraph_ext::detail
