#include "compiled_kernel.h"

#include <map>
#include <mutex>
#include <utility>

#include "../driver/devices.h"
#include "../driver/error.h"
#include "../driver/kernel.h"
#include "../driver/nvrtc.h"
#include "../driver/streams.h"
#include "disk_cache.h"
#include "source.h"

namespace cudagraph_ext::detail {

CompiledKernel& CompiledKernel::of(const FusedKernel& kernel, int device) {
  static auto& mutex = *new std::mutex;
  static auto& known = *new std::map<std::pair<int, std::string>, CompiledKernel>;
  std::string source = kernel_source(kernel);
  const std::lock_guard lock(mutex);
  auto& entry = *known.try_emplace({device, std::move(source)}).first;
  if (!entry.second.task_) {
    entry.second.task_.emplace(
        [&entry, name = kernel.name] {
          entry.second.load(entry.first.second, name, entry.first.first);
        },
        Task::Queue::Compiler);
  }
  return entry.second;
}

void CompiledKernel::load(const std::string& source, const std::string& name, int device) {
  try {
    const RelaxedThread relaxed;
    check(cudaSetDevice(device), "choose its device");
    const std::string whole = with_device_code(source);
    const std::string architecture = architecture_of(device);
    const std::string key = nvrtc_version() + ' ' + architecture + whole;
    const DiskCache cache(DiskCache::default_folder());
    std::optional<std::string> cubin = cache.read(key);
    if (!cubin) cache.write(key, cubin.emplace(compile_to_cubin(whole, architecture)));
    function_ = load_function(*cubin, name);
  } catch (const std::exception& error) {
    cudaGetLastError();
    failure_ = error.what();
  }
}

}  // namespace cudagraph_ext::detail
