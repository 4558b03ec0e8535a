#pragma once

#include <memory>
#include <span>
#include <vector>

#include "../driver/handle.h"
#include "lowering.h"

namespace cudagraph_ext::detail {

/// An instantiated graph for each stage. It is not thread-safe, and its device must be current for
/// every call.
class Executable {
 public:
  /// Waits for the launches in flight, so let go of a `Pointer` only while holding no lock.
  struct Disposer {
    void operator()(Executable* executable) const noexcept;
  };
  using Pointer = std::unique_ptr<Executable, Disposer>;

  static Pointer make(std::shared_ptr<Lowered> lowered, std::shared_ptr<Pool> pool,
                      const std::vector<bool>& enabled);

  /// Takes on another capture's parameters without an instantiation, if CUDA can.
  bool try_update(const std::shared_ptr<Lowered>& lowered, std::shared_ptr<Pool> pool,
                  const std::vector<bool>& enabled);

  /// A stage ignores the copies for which it has no hidden node.
  void launch(size_t stage, std::span<const Copy> head, std::span<const Copy> tail,
              cudaStream_t stream);

  /// If CUDA refuses one, every node goes back to what it was.
  void set_enabled(std::span<const uint32_t> nodes, bool enabled);
  void switch_to(const std::vector<bool>& enabled);
  [[nodiscard]] const std::vector<bool>& mask() const { return enabled_; }
  /// This and `flags` ask the driver.
  [[nodiscard]] bool enabled(uint32_t node) const;
  [[nodiscard]] uint64_t flags() const;

  [[nodiscard]] const Lowered& lowered() const { return *latest_; }
  [[nodiscard]] const Lowered& instantiated() const { return *first_; }
  [[nodiscard]] cudaGraphExec_t raw(size_t stage) const { return execs_[stage].get(); }

 private:
  Executable(std::shared_ptr<Lowered> lowered, std::shared_ptr<Pool> pool);
  void switch_node(uint32_t node, bool enabled);

  std::shared_ptr<Pool> pool_;
  /// The one that was instantiated. CUDA goes on naming nodes by it after an update.
  std::shared_ptr<Lowered> first_;
  std::shared_ptr<Lowered> latest_;
  std::vector<bool> enabled_;
  std::vector<ExecHandle> execs_;
};

}  // namespace cudagraph_ext::detail
