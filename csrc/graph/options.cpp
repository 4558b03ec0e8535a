#include "options.h"

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <limits>
#include <list>
#include <mutex>

#include "../compat/extensions.h"
#include "../driver/devices.h"
#include "../driver/error.h"
#include "spelling.h"

namespace cudagraph_ext {
namespace detail {
namespace {

void parse(const std::string& variable, std::string_view text, bool& field) {
  constexpr auto kWords =
      std::to_array<std::string_view>({"1", "0", "true", "false", "on", "off", "yes", "no"});
  field = parse_choice(variable, text, kWords) % 2 == 0;
}

void parse(const std::string& variable, std::string_view text, int& field) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), field);
  if (error != std::errc() || end != text.data() + text.size()) {
    throw std::invalid_argument(variable + " must be an integer; found " + in_quotes(text));
  }
}

void parse(const std::string& variable, std::string_view text, DeviceSelectionStrategy& field) {
  field = parse_enum<DeviceSelectionStrategy>(variable, text);
}

std::string variable_of(std::string name) {
  for (char& letter : name) letter = static_cast<char>(std::toupper(letter));
  return "CUDAGRAPH_EXT_" + name;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

/// The defaults pass without a CUDA call, which would keep the process from forking.
void validate(const BackendOptions& options, std::string (*subject)(std::string)) {
  if (options.default_stream_priority != 0) {
    check_priority(subject("default_stream_priority"), options.default_stream_priority,
                   std::nullopt);
  }
  if (options.preferred_device_id != 0) {
    check_device(subject("preferred_device_id"), options.preferred_device_id);
  }
}

/// Readers hold no lock, so a set of options is never freed. Equal sets are stored once.
const BackendOptions* intern(const BackendOptions& options) {
  static std::mutex mutex;
  static auto& known = *new std::list<BackendOptions>;
  const std::lock_guard lock(mutex);
  const auto found = std::ranges::find(known, options);
  return found != known.end() ? &*found : &known.emplace_back(options);
}

}  // namespace

std::atomic<const BackendOptions*> published_options = nullptr;

BackendOptions options_from(const std::function<const char*(const char*)>& variable) {
  BackendOptions options;
  for_each_option(options, [&](const char* name, auto& field) {
    const std::string key = variable_of(name);
    const char* value = variable(key.c_str());
    const std::string_view text = trimmed(value != nullptr ? value : "");
    if (!text.empty()) parse(key, text, field);
  });
  validate(options, variable_of);
  return options;
}

const BackendOptions& load_options() {
  const BackendOptions* loaded =
      intern(options_from([](const char* name) { return std::getenv(name); }));
  const BackendOptions* earlier = nullptr;
  return published_options.compare_exchange_strong(earlier, loaded) ? *loaded : *earlier;
}

void check_priority(const std::string& subject, int priority, std::optional<int> device) {
  const std::string found = "; found " + std::to_string(priority);
  if (c10::cuda::device_count() == 0) {
    if (priority <= 0) return;
    throw std::invalid_argument(subject + " must be 0 (lowest) or negative (higher)" + found);
  }
  const auto [lowest, highest] = priority_range(device);
  if (priority > lowest || priority < highest) {
    throw std::invalid_argument(subject + " must be in the device's range, from " +
                                std::to_string(lowest) + " (lowest) to " + std::to_string(highest) +
                                " (highest)" + found);
  }
}

void check_device(const std::string& subject, int64_t device) {
  const int count = c10::cuda::device_count();  // NOLINT(bugprone-signed-char-misuse)
  // Without a GPU any index passes, so that one configuration serves machines of both kinds.
  const int limit = count > 0 ? count : std::numeric_limits<c10::DeviceIndex>::max();
  if (device >= 0 && device < limit) return;
  throw std::invalid_argument(subject + " must be a GPU's index, from 0 to " +
                              std::to_string(limit - 1) + "; found " + std::to_string(device));
}

void require_gpu(const char* action) {
  if (c10::cuda::device_count() == 0) {
    throw GraphError(std::string(action) + " needs a GPU, and torch finds no CUDA device");
  }
}

}  // namespace detail

BackendOptions options() { return detail::current_options(); }

void configure(const BackendOptions& options) {
  detail::validate(options, [](std::string name) { return name; });
  detail::published_options.store(detail::intern(options), std::memory_order_release);
}

void trust_extension(const std::string& path) {
  if (detail::trust_libraries(path)) return;
  throw std::invalid_argument("no loaded library is at or under " + detail::in_quotes(path) +
                              "; import or load the extension first");
}

int select_device() {
  const BackendOptions& options = detail::current_options();
  detail::require_gpu("select_device()");
  return detail::choose_device(detail::describe_devices(c10::cuda::device_count()),
                               options.device_selection_strategy, options.preferred_device_id);
}

std::pair<int, int> priority_range(std::optional<int> device) {
  detail::require_gpu("priority_range()");
  c10::cuda::OptionalCUDAGuard guard;
  if (device) {
    detail::check_device("device", *device);
    guard.set_index(static_cast<c10::DeviceIndex>(*device));
  }
  return detail::current_priority_range();
}

}  // namespace cudagraph_ext
