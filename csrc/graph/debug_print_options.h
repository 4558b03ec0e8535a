#pragma once

#include <cstdint>

namespace cudagraph_ext {

/// What the driver's DOT dump includes. In order, the fields are bits 0 to 15 of its flags.
struct DebugPrintOptions {
  bool verbose = false;
  bool runtime_types = false;
  bool kernel_node_params = false;
  bool memcpy_node_params = false;
  bool memset_node_params = false;
  bool host_node_params = false;
  bool event_node_params = false;
  bool ext_semas_signal_node_params = false;
  bool ext_semas_wait_node_params = false;
  bool kernel_node_attributes = false;
  bool handles = false;
  bool mem_alloc_node_params = false;
  bool mem_free_node_params = false;
  bool batch_mem_op_node_params = false;
  bool extra_topo_info = false;
  bool conditional_node_params = false;

  [[nodiscard]] uint32_t flags() const;
  /// Throws `std::invalid_argument` if a bit beyond the sixteen is set.
  static DebugPrintOptions from_flags(int64_t flags);
  bool operator==(const DebugPrintOptions&) const = default;
};

}  // namespace cudagraph_ext
