#pragma once

namespace cudagraph_ext::detail {

struct LaunchOptions {
  bool log = false;
  bool synchronize = false;
};

}  // namespace cudagraph_ext::detail
