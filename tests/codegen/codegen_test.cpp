#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <set>
#include <thread>

#include "../../csrc/codegen/disk_cache.h"
#include "../../csrc/codegen/source.h"
#include "../../csrc/driver/error.h"
#include "../../csrc/driver/nvrtc.h"
#include "../../csrc/passes/fusion/fusion.h"
#include "../recorded_programs.h"

namespace cudagraph_ext::detail {
namespace {

namespace fs = std::filesystem;

using GeneratedKernels = RecordedProgram;
INSTANTIATE_FOR_WORKLOADS(GeneratedKernels);

TEST_P(GeneratedKernels, AreFewAndCompileForAnOldGpuAndANewOne) {
  std::set<std::string> sources;
  for (const Group& group : find_groups(program_).groups)
    sources.insert(kernel_source(group.kernel));
  EXPECT_LE(sources.size(), 20);
  for (const std::string& source : sources) {
    for (const char* architecture : {"sm_75", "sm_90"}) {
      EXPECT_THAT(compile_to_cubin(with_device_code(source), architecture),
                  testing::StartsWith("\177ELF"));
    }
  }
}

TEST(Nvrtc, SaysWhatIsWrongWithASource) {
  EXPECT_THAT([] { compile_to_cubin("nonsense", "sm_90"); },
              testing::ThrowsMessage<GraphError>(testing::HasSubstr("error")));
}

class DiskCaches : public testing::Test {
 protected:
  ~DiskCaches() override {
    if (fs::exists(folder_)) std::ranges::for_each(files(), [](auto& it) { fs::remove(it); });
    fs::remove(folder_);
    fs::remove(root_);
  }

  [[nodiscard]] std::vector<fs::path> files() const {
    return {fs::directory_iterator(folder_), fs::directory_iterator()};
  }

  const fs::path root_ = fs::path(testing::TempDir()) / ("kernels-" + std::to_string(getpid()));
  const fs::path folder_ = root_ / "cache";
  const std::string value_ = std::string(1000, '\0') + "\nend";
};

TEST_F(DiskCaches, GiveBackWhatWasWrittenAndKeepItFromOtherUsers) {
  DiskCache(folder_ / "").write("key", value_);
  EXPECT_EQ(DiskCache(folder_).read("key"), value_);
  EXPECT_EQ(DiskCache(folder_).read("another key"), std::nullopt);
  EXPECT_EQ(fs::status(folder_).permissions(), fs::perms::owner_all);
}

TEST_F(DiskCaches, MissAFileThatIsCutShortOrIsAnothers) {
  const DiskCache cache(folder_);
  cache.write("key", value_);
  const fs::path file = files().at(0);
  for (const uintmax_t size : {fs::file_size(file) - 1, uintmax_t{0}}) {
    fs::resize_file(file, size);
    EXPECT_EQ(cache.read("key"), std::nullopt);
  }
  fs::remove(file);
  cache.write("another key", value_);
  fs::rename(files().at(0), file);
  EXPECT_EQ(cache.read("key"), std::nullopt);
}

TEST_F(DiskCaches, DoNotUseAFolderThatOthersMayWriteTo) {
  DiskCache(folder_).write("key", value_);
  fs::permissions(folder_, fs::perms::others_write, fs::perm_options::add);
  EXPECT_EQ(DiskCache(folder_).read("key"), std::nullopt);
}

TEST_F(DiskCaches, MissWhereNothingCanBeWritten) {
  const DiskCache removed(folder_);
  fs::remove(folder_);
  for (const DiskCache& cache : {removed, DiskCache("/dev/null/cache"), DiskCache("")}) {
    cache.write("key", value_);
    EXPECT_EQ(cache.read("key"), std::nullopt);
  }
}

TEST_F(DiskCaches, DropWhatWasUsedLongestAgoAndNoFileOfTheUsers) {
  const DiskCache cache(folder_, 2500);
  std::ofstream(folder_ / "notes") << std::string(5000, 'x');
  cache.write("first", value_);
  cache.write("second", value_);
  for (const fs::path& file : files()) {
    fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(1));
  }
  EXPECT_TRUE(cache.read("first"));
  cache.write("third", value_);
  EXPECT_TRUE(cache.read("first") && cache.read("third") && !cache.read("second"));
  EXPECT_TRUE(fs::exists(folder_ / "notes"));
}

TEST_F(DiskCaches, NeverShowHalfAFileToThoseThatShareThem) {
  std::vector<std::jthread> users(4);
  for (std::jthread& user : users) {
    user = std::jthread([&] {
      for (int i = 0; i < 100; ++i) {
        const DiskCache cache(folder_);
        cache.write("key", value_);
        EXPECT_EQ(cache.read("key"), value_);
      }
    });
  }
}

}  // namespace
}  // namespace cudagraph_ext::detail
