#include "disk_cache.h"

#include <c10/util/hash.h>
#include <dirent.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utime.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <sstream>
#include <tuple>
#include <vector>

namespace cudagraph_ext::detail {
namespace {

namespace fs = std::filesystem;

/// Only files with this in their names are ever deleted.
constexpr std::string_view kSuffix = ".fused-kernel";

/// A file begins with this, which ties its contents to its name.
std::string seal(const fs::path& path, const std::string& value) {
  return c10::sha1(path.filename().string() + value).str();
}

}  // namespace

fs::path DiskCache::default_folder() {
  for (const auto& [variable, below] : {std::pair{"CUDAGRAPH_EXT_CACHE", ""},
                                        {"XDG_CACHE_HOME", "torch_cudagraph_ext"},
                                        {"HOME", ".cache/torch_cudagraph_ext"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value) / below;
  }
  return {};
}

DiskCache::DiskCache(fs::path folder, uintmax_t most_bytes)
    : folder_(folder.has_filename() ? std::move(folder) : folder.parent_path()),
      most_bytes_(most_bytes) {
  std::error_code ignored;
  fs::create_directories(folder_.parent_path(), ignored);
  mkdir(folder_.c_str(), S_IRWXU);
  struct stat status {};
  usable_ = stat(folder_.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
            status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

fs::path DiskCache::path_of(const std::string& key) const {
  return folder_ / c10::sha1(key).str().append(kSuffix);
}

std::optional<std::string> DiskCache::read(const std::string& key) const {
  if (!usable_) return std::nullopt;
  const fs::path path = path_of(key);
  std::ifstream file(path, std::ios::binary);
  std::string found;
  std::ostringstream value;
  std::getline(file, found);
  value << file.rdbuf();
  if (found != seal(path, value.str())) return std::nullopt;
  utime(path.c_str(), nullptr);
  return value.str();
}

// A file gets its name only once it is whole.
void DiskCache::write(const std::string& key, const std::string& value) const {
  if (!usable_) return;
  const fs::path path = path_of(key);
  std::string draft = path.string() + ".XXXXXX";
  const int file = mkstemp(draft.data());
  if (file < 0) return;
  const std::string contents = seal(path, value) + '\n' + value;
  const bool whole = ::write(file, contents.data(), contents.size()) == std::ssize(contents);
  if (close(file) != 0 || !whole || rename(draft.c_str(), path.c_str()) != 0) unlink(draft.c_str());
  trim();
}

// Torch exports its own copy of std::filesystem, in which `remove_all` calls a null pointer. So
// folders are read with the C library.
void DiskCache::trim() const {
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(folder_.c_str()), closedir);
  std::vector<std::tuple<time_t, uintmax_t, std::string>> files;
  while (const dirent* entry = folder ? readdir(folder.get()) : nullptr) {
    struct stat status {};
    if (std::string_view(entry->d_name).find(kSuffix) != std::string_view::npos &&
        fstatat(dirfd(folder.get()), entry->d_name, &status, 0) == 0) {
      files.emplace_back(status.st_mtime, status.st_size, entry->d_name);
    }
  }
  std::ranges::sort(files, std::greater());
  uintmax_t kept = 0;
  for (const auto& [_, bytes, name] : files) {
    if ((kept += bytes) > most_bytes_) unlinkat(dirfd(folder.get()), name.c_str(), 0);
  }
}

}  // namespace cudagraph_ext::detail
