#pragma once

#include <ATen/core/ivalue.h>

#include "buffer_log.h"

namespace cudagraph_ext::detail {

/// An operator's argument or result as plain data. Its tensors get `effect`.
Operand to_operand(const c10::IValue& value, Effect effect, BufferLog& buffers);

}  // namespace cudagraph_ext::detail
