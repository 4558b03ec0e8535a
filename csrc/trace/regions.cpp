#include "regions.h"

#include <utility>
#include <vector>

#include "../driver/error.h"

namespace cudagraph_ext::detail {
namespace {

thread_local std::string region;
thread_local std::vector<size_t> starts;

}  // namespace

void begin_region(std::string name) {
  starts.push_back(region.size());
  region += region.empty() ? std::move(name) : "." + name;
}

void end_region() {
  if (starts.empty()) throw GraphError("cannot end a region: none is open on this thread.");
  region.resize(starts.back());
  starts.pop_back();
}

const std::string& current_region() { return region; }

}  // namespace cudagraph_ext::detail
