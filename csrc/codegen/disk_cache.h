#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace cudagraph_ext::detail {

/// Compiled kernels on disk, which processes may share. Nothing here throws: a folder that cannot
/// be used, or a file that is damaged, is a miss.
class DiskCache {
 public:
  static constexpr uintmax_t kDefaultBytes = uintmax_t{256} << 20;

  /// CUDAGRAPH_EXT_CACHE, or `torch_cudagraph_ext` among the user's caches.
  static std::filesystem::path default_folder();

  /// It makes the folder. Its files are run as code, so one that others may write to is not used.
  explicit DiskCache(std::filesystem::path folder, uintmax_t most_bytes = kDefaultBytes);

  [[nodiscard]] std::optional<std::string> read(const std::string& key) const;
  /// Makes room by deleting the files that were used longest ago.
  void write(const std::string& key, const std::string& value) const;

 private:
  [[nodiscard]] std::filesystem::path path_of(const std::string& key) const;
  void trim() const;

  std::filesystem::path folder_;
  uintmax_t most_bytes_;
  bool usable_ = false;
};

}  // namespace cudagraph_ext::detail
