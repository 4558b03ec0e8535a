#pragma once

#include <string>
#include <vector>

#include "loaded_library.h"

namespace cudagraph_ext::detail {

struct Symbol {
  std::string name;  ///< Mangled.
  Extent offsets;    ///< From the library's base, or from the start of a thread's block.
  bool is_thread_local = false;
  bool is_exported = false;
};

/// A library's variables, by the symbol table in its file. There are none if it is stripped, or if
/// that file has gone or is another one now.
const std::vector<Symbol>& variable_symbols(const LoadedLibrary& pinned);

/// The functions of a CUDA runtime that is linked into it, as nvcc does by default.
std::vector<Extent> cuda_runtime_code(const LoadedLibrary& library);

/// Whether a word among its shared variables is as that file has it, and so is no address.
bool is_as_in_file(const LoadedLibrary& library, uintptr_t at);

}  // namespace cudagraph_ext::detail
