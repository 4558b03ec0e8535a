#include "statistics.h"

namespace cudagraph_ext {

std::vector<std::pair<std::string, double>> GraphStatistics::numbers() const {
  const auto seconds = [](Time time) {
    return std::chrono::duration<double>(time.time_since_epoch()).count();
  };
  std::vector<std::pair<std::string, double>> fields = {
      {"capture_mode", static_cast<int>(capture_mode)},
      {"created_at", seconds(created_at)},
      {"node_count", node_count},
      {"launched_node_count", launched_node_count},
      {"edge_count", edge_count},
      {"execution_count", execution_count},
      {"instantiation_count", instantiation_count},
      {"update_count", update_count},
      {"optimization_count", optimization_count},
      {"error_count", error_count},
      {"total_execution_time_ms", total_execution_time_ms},
      {"last_execution_time_ms", last_execution_time_ms},
      {"memory_bytes", memory_bytes},
  };
  if (last_executed_at) fields.emplace_back("last_executed_at", seconds(*last_executed_at));
  return fields;
}

}  // namespace cudagraph_ext
