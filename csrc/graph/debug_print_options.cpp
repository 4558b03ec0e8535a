#include "debug_print_options.h"

#include <array>
#include <stdexcept>
#include <string>

namespace cudagraph_ext {
namespace {

constexpr std::array kBits = {
    &DebugPrintOptions::verbose,
    &DebugPrintOptions::runtime_types,
    &DebugPrintOptions::kernel_node_params,
    &DebugPrintOptions::memcpy_node_params,
    &DebugPrintOptions::memset_node_params,
    &DebugPrintOptions::host_node_params,
    &DebugPrintOptions::event_node_params,
    &DebugPrintOptions::ext_semas_signal_node_params,
    &DebugPrintOptions::ext_semas_wait_node_params,
    &DebugPrintOptions::kernel_node_attributes,
    &DebugPrintOptions::handles,
    &DebugPrintOptions::mem_alloc_node_params,
    &DebugPrintOptions::mem_free_node_params,
    &DebugPrintOptions::batch_mem_op_node_params,
    &DebugPrintOptions::extra_topo_info,
    &DebugPrintOptions::conditional_node_params,
};

}  // namespace

uint32_t DebugPrintOptions::flags() const {
  uint32_t flags = 0;
  for (size_t bit = 0; bit < kBits.size(); ++bit) {
    if (this->*kBits[bit]) flags |= 1U << bit;
  }
  return flags;
}

DebugPrintOptions DebugPrintOptions::from_flags(int64_t flags) {
  if (flags < 0 || (flags >> kBits.size()) != 0) {
    throw std::invalid_argument("flags must be from 0 to 65535; found " + std::to_string(flags));
  }
  DebugPrintOptions options;
  for (size_t bit = 0; bit < kBits.size(); ++bit) options.*kBits[bit] = ((flags >> bit) & 1) != 0;
  return options;
}

}  // namespace cudagraph_ext
