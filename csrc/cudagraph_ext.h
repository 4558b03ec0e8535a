#pragma once

// The whole C++ interface, and torch::jit::load to go with it. What lies in the namespace
// cudagraph_ext::detail may change in any release.

#include <torch/csrc/jit/serialization/import.h>

#include "driver/error.h"
#include "frontends/torchscript/wrappers.h"
#include "graph/graph.h"
#include "graph/options.h"
