#include "monitor.h"

namespace cudagraph_ext::detail {

std::function<std::unique_ptr<Monitor>()>& monitor_factory() {
  static auto* factory = new std::function<std::unique_ptr<Monitor>()>;
  return *factory;
}

}  // namespace cudagraph_ext::detail
