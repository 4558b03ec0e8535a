#pragma once

#include <array>
#include <cstdint>

namespace cudagraph_ext::detail {

/// How often each signature was used lately, in fixed memory (64 KiB). Not thread-safe.
///
/// Counts may be too low, never too high: a slot belongs to one hash, so a crowd of rare ones
/// cannot add up to a popular signature. They halve every thousand uses or so, and fall sooner for
/// a signature that has been absent for much longer than its count would suggest.
class Popularity {
 public:
  /// Records a use, and returns the count with it. Call it for every use, of residents too.
  uint32_t count(uint64_t hash) noexcept;
  [[nodiscard]] uint32_t peek(uint64_t hash) const noexcept;

 private:
  /// A count is aged as it is read, so no use ever pays for a sweep of the table.
  struct Slot {
    uint64_t hash = 0;
    uint64_t count : 16 = 0;
    uint64_t last_use : 48 = 0;
  };
  using Bucket = std::array<Slot, 4>;
  static constexpr int kBucketBits = 10;

  static uint64_t bucket_of(uint64_t hash) noexcept;
  [[nodiscard]] uint32_t aged(const Slot& slot) const noexcept;

  std::array<Bucket, 1U << kBucketBits> buckets_{};
  uint64_t uses_ = 0;
};

/// Whether a signature is used so clearly more than the least used resident that it should take
/// its place. Both are counts from one `Popularity`.
bool displaces(uint32_t candidate, uint32_t least_used) noexcept;

}  // namespace cudagraph_ext::detail
