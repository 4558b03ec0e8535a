#include "clusters.h"

#include <algorithm>
#include <functional>

#include "../dependencies.h"

namespace cudagraph_ext::detail {
namespace {

constexpr size_t kMostPrimitives = 64;
/// Clusters that lie further apart than this are not joined, which keeps the search linear.
constexpr ptrdiff_t kReach = 96;

bool reads_buffer(const Primitive& primitive, uint32_t buffer) {
  return std::ranges::count(primitive.reads, buffer, &View::buffer) > 0;
}

/// Numbers are those of the block's tasks. A cluster has the number of one of its members.
class Clusterer {
 public:
  Clusterer(const Opened& opened, const BasicBlock& block)
      : opened_(opened), block_(block), waits_(memory_dependencies(block)) {}

  std::vector<Cluster> run() && {
    for (uint32_t task = 0; task < block_.size(); ++task) {
      cluster_of_.push_back(task);
      members_.push_back({task});
      order_.push_back(task);
      if (primitive(task)) join_others(task);
    }
    std::vector<Cluster> clusters;
    for (const uint32_t number : order_) {
      Cluster& cluster = clusters.emplace_back(std::move(members_[number]));
      for (uint32_t& task : cluster) task = instruction(task);
    }
    return clusters;
  }

 private:
  [[nodiscard]] uint32_t instruction(uint32_t task) const {
    return static_cast<uint32_t>(block_[task] - opened_.program.instructions.data());
  }

  [[nodiscard]] const std::optional<Primitive>& primitive(uint32_t task) const {
    return opened_.pieces[instruction(task)].primitive;
  }

  /// A window computes each element several times, which pays only if nobody else needs it.
  [[nodiscard]] bool feeds(uint32_t producer, uint32_t task) const {
    const Primitive& own = primitive(task).value();
    return std::ranges::any_of(primitive(producer).value().writes, [&](const Write& write) {
      const auto is_same = [&](const Write& it) { return it.view.buffer == write.view.buffer; };
      if (own.window == 0 || write.view.buffer != own.reads[0].buffer) {
        return reads_buffer(own, write.view.buffer) || std::ranges::any_of(own.writes, is_same);
      }
      return opened_.users(instruction(producer), write.view) == std::vector{instruction(task)};
    });
  }

  [[nodiscard]] bool shares_input(uint32_t other, uint32_t task) const {
    return primitive(other) && primitive(task).value().window == 0 &&
           std::ranges::any_of(primitive(other).value().reads, [&](const View& view) {
             return reads_buffer(primitive(task).value(), view.buffer);
           });
  }

  void join_others(uint32_t task) {
    std::vector<uint32_t> earlier = waits_[task];
    std::ranges::sort(earlier, std::greater());
    for (const uint32_t other : earlier) {
      if (primitive(other) && feeds(other, task)) join(cluster_of_[other], cluster_of_[task]);
    }
    // Such as the two gradients of a product.
    if (order_.size() < 2 || order_.back() != cluster_of_[task]) return;
    const uint32_t before = order_[order_.size() - 2];
    if (std::ranges::any_of(members_[before],
                            [&](uint32_t it) { return shares_input(it, task); })) {
      join(before, cluster_of_[task]);
    }
  }

  /// Regions stay apart, so that toggling one never cuts through a kernel.
  [[nodiscard]] bool go_together(uint32_t one, uint32_t other) const {
    const Rows* rows = nullptr;
    for (const uint32_t cluster : {one, other}) {
      for (const uint32_t task : members_[cluster]) {
        const std::optional<Rows>& own = primitive(task).value().rows;
        if (own && rows != nullptr && !rows->matches(*own)) return false;
        if (own) rows = &*own;
      }
    }
    return block_[one]->region == block_[other]->region &&
           members_[one].size() + members_[other].size() <= kMostPrimitives;
  }

  [[nodiscard]] bool waits_for(uint32_t cluster, const std::vector<uint32_t>& clusters) const {
    return std::ranges::any_of(members_[cluster], [&](uint32_t task) {
      return std::ranges::any_of(waits_[task], [&](uint32_t earlier) {
        return std::ranges::count(clusters, cluster_of_[earlier]) > 0;
      });
    });
  }

  /// Of the clusters between the two, those that wait for the first go after both, and the rest
  /// before. That cannot be done if the second waits for one of the former.
  void join(uint32_t one, uint32_t other) {
    const auto window = order_.end() - std::min(kReach, std::ssize(order_));
    auto first = std::find(window, order_.end(), one);
    auto second = std::find(window, order_.end(), other);
    if (first > second) std::swap(first, second);
    if (one == other || second == order_.end() || !go_together(one, other)) return;
    const uint32_t kept = *first;
    const uint32_t absorbed = *second;
    std::vector<uint32_t> before;
    std::vector<uint32_t> after = {kept};
    for (auto between = first + 1; between != second; ++between) {
      (waits_for(*between, after) ? after : before).push_back(*between);
    }
    if (waits_for(absorbed, {after.begin() + 1, after.end()})) return;
    std::ranges::copy(after, std::ranges::copy(before, first).out);
    order_.erase(second);
    for (const uint32_t task : members_[absorbed]) {
      cluster_of_[task] = kept;
      members_[kept].insert(std::ranges::upper_bound(members_[kept], task), task);
    }
  }

  const Opened& opened_;
  const BasicBlock& block_;
  const Dag waits_;
  std::vector<uint32_t> cluster_of_;
  std::vector<std::vector<uint32_t>> members_;
  std::vector<uint32_t> order_;
};

}  // namespace

std::vector<Cluster> find_clusters(const Opened& opened, const BasicBlock& block) {
  return Clusterer(opened, block).run();
}

}  // namespace cudagraph_ext::detail
