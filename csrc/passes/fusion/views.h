#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "../../ir/program.h"

namespace cudagraph_ext::detail {

int64_t element_count(std::span<const int64_t> sizes);
/// Its dimensions with more than one element, from the largest stride to the smallest.
std::vector<size_t> memory_order(const View& view);
/// Whether each dimension steps over all of the next, so that no two elements share an address.
bool is_nested(const View& view);
/// Whether its elements fill its span, in any order.
bool is_dense(const View& view);
bool is_contiguous(const View& view);
bool have_same_elements(const View& one, const View& other);

/// Whether `outer` has every element of `inner`, as far as is easy to tell.
bool covers(const View& outer, const View& inner);

}  // namespace cudagraph_ext::detail
