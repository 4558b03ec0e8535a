#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace cudagraph_ext {

/// The values are `cudaLaunchAttributeID`'s.
enum class AttributeKind : uint8_t {
  COOPERATIVE = 2,
  CLUSTER_DIMENSION = 4,
  CLUSTER_SCHEDULING_POLICY = 5,
  PRIORITY = 8,
};

/// How the blocks of a cluster are placed. The values are `cudaClusterSchedulingPolicy`'s.
enum class ClusterSchedulingPolicy : uint8_t { DEFAULT = 0, SPREAD = 1, LOAD_BALANCING = 2 };

namespace detail {
struct AttributeCodec;
}

/// One launch attribute of a kernel node, with its value. Fields of other kinds read as zero.
class KernelNodeAttribute {
 public:
  /// Lower numbers run first; see `priority_range`.
  static KernelNodeAttribute priority(int64_t priority);
  /// In blocks. Throws `std::invalid_argument` unless all three are positive.
  static KernelNodeAttribute cluster_dimension(int64_t x, int64_t y = 1, int64_t z = 1);
  static KernelNodeAttribute cluster_scheduling_policy(ClusterSchedulingPolicy policy);
  static KernelNodeAttribute cooperative(bool enabled);

  [[nodiscard]] AttributeKind attribute() const { return kind_; }
  /// The priority, the policy's number, or the cooperative flag.
  [[nodiscard]] int int_value() const { return is_cluster() ? 0 : words_[0]; }
  /// A node that is launched without clusters reads as (0, 0, 0).
  [[nodiscard]] int x() const { return is_cluster() ? words_[0] : 0; }
  [[nodiscard]] int y() const { return words_[1]; }
  [[nodiscard]] int z() const { return words_[2]; }
  [[nodiscard]] bool cooperative_enabled() const;
  [[nodiscard]] ClusterSchedulingPolicy cluster_scheduling_policy_preference() const;

  /// As the call that makes it: "priority(-5)".
  [[nodiscard]] std::string str() const;
  bool operator==(const KernelNodeAttribute&) const = default;

 private:
  friend struct detail::AttributeCodec;
  KernelNodeAttribute(AttributeKind kind, std::array<int32_t, 3> words)
      : kind_(kind), words_(words) {}
  [[nodiscard]] bool is_cluster() const { return kind_ == AttributeKind::CLUSTER_DIMENSION; }

  AttributeKind kind_;
  std::array<int32_t, 3> words_;
};

namespace detail {

/// An attribute as its kind's number and three words: the form that the driver takes, and the one
/// that is saved.
struct AttributeCodec {
  static std::array<int32_t, 3> words(const KernelNodeAttribute& value) { return value.words_; }
  /// Throws `std::invalid_argument` if no attribute has this form.
  static KernelNodeAttribute decode(int64_t kind, std::array<int32_t, 3> words);
};

}  // namespace detail
}  // namespace cudagraph_ext
