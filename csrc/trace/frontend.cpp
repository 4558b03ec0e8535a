#include "frontend.h"

namespace cudagraph_ext::detail {

std::function<std::unique_ptr<Frontend>()>& frontend_factory() {
  static auto* factory = new std::function<std::unique_ptr<Frontend>()>;
  return *factory;
}

}  // namespace cudagraph_ext::detail
