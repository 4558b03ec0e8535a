#pragma once

#include <ATen/core/ivalue.h>

#include <cstdint>

namespace cudagraph_ext::detail {

/// Mixes an operator's argument into `hash`: its plain values, and its tensors' types and shapes.
uint64_t fingerprint_of(const c10::IValue& value, uint64_t hash);

/// Mixes the contents of a plain CPU tensor into `hash`.
uint64_t fingerprint_of_contents(const at::Tensor& tensor, uint64_t hash);

}  // namespace cudagraph_ext::detail
