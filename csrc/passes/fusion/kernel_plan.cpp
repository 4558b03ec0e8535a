#include "kernel_plan.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "../../ir/words.h"
#include "thread.h"
#include "views.h"

namespace cudagraph_ext::detail {
namespace {

constexpr uint32_t kBlockThreads = 128;
constexpr int64_t kMostBlockThreads = 1024;
constexpr size_t kMostSections = 16;
/// Before a row in shared memory, for what its reductions pass between warps. The kernels in
/// `codegen/device_code.h` skip as many.
constexpr uint32_t kScratchBytes = 80;

/// The elements of a view that a thread stores.
struct Stored {
  size_t section = 0;
  View view;
  std::vector<Index> offsets;  ///< Empty if another thread may load them.
};

std::string name_of(std::span<const Primitive* const> group) {
  constexpr size_t kLongest = 48;
  std::string name = "fused";
  for (const Primitive* primitive : group) {
    const std::string word = (primitive->name.starts_with('_') ? "" : "_") + primitive->name;
    if (name.size() < kLongest && !has_one_of(name, {word})) name += word;
  }
  return name;
}

double instructions_in(const Section& section) {
  constexpr double kFunction = 12;
  double count = 0;
  for (const Line& line : section.lines) {
    if (line.operands.empty()) continue;
    const bool dear = has_one_of(
        line.formula, {"/", "exp", "log", "tanh", "erf", "pow", "sig", "sin", "cos", "share"});
    count += dear ? 2 * kFunction : 1;
  }
  return count;
}

class KernelPlanner {
 public:
  KernelPlanner(std::span<const Primitive* const> group, std::span<const Buffer> buffers,
                const Tuning& tuning)
      : group_(group), buffers_(buffers), tuning_(tuning), kernel_{name_of(group)} {
    for (const Primitive* primitive : group) {
      if (!primitive->rows) continue;
      if (!rows_) rows_ = primitive->rows;
      require_fusable(rows_->matches(*primitive->rows));
      rows_->least_threads = std::max(rows_->least_threads, primitive->rows->least_threads);
    }
    kernel_.threads = kBlockThreads;
  }

  FusedKernel plan(std::span<const View> needed) && {
    // Tensors of one size share a section, and so the work that they have in common.
    std::vector<View> of_rows;
    std::map<int64_t, std::vector<View>, std::greater<>> by_size;
    for (size_t i = 0; i < needed.size(); ++i) {
      const auto makes_it_needless = [&](const View& other) {
        return covers(other, needed[i]) && (&other > &needed[i] || !covers(needed[i], other));
      };
      if (std::ranges::any_of(needed, makes_it_needless)) continue;
      const int64_t size = element_count(needed[i].sizes);
      const bool in_rows = rows_ && (size == rows_->count || size == rows_->count * rows_->length);
      (in_rows ? of_rows : by_size[size]).push_back(needed[i]);
    }
    require_fusable(by_size.size() < kMostSections);
    if (!of_rows.empty()) add_rows(of_rows);
    for (const auto& [size, views] : by_size) add_elements(size, views);
    kernel_.blocks = std::max(kernel_.blocks, 1U);
    require_no_race();
    tidy(kernel_.accesses);
    require_fusable(fused_time() <= captured_time());
    return std::move(kernel_);
  }

 private:
  void add_rows(std::span<const View> views) {
    const auto [count, length, least_threads] = rows_.value();
    int64_t width = 1;
    while (length % (2 * width) == 0 &&
           length / width > (width < 4 ? 2 * kWarpThreads - 1 : kMostBlockThreads) && width < 8) {
      width *= 2;
    }
    const int64_t busy = length / width;
    require_fusable(busy <= kMostBlockThreads);
    kernel_.threads =
        std::max<int64_t>(least_threads, (busy + kWarpThreads - 1) / kWarpThreads * kWarpThreads);
    kernel_.shared_bytes = length * sizeof(float) + kScratchBytes;

    Thread thread(group_, buffers_, kernel_.parameters, width);
    const Index row = thread.index_from(thread.apply("uint32", "block"), count);
    const Index first = thread.indexer.add(thread.enter_row(length), row, length);
    std::vector<Store> stores;
    for (const View& view : views) {
      if (element_count(view.sizes) == count) {
        store(thread, view, view, row, 1, thread.apply("bool", "threadIdx.x == 0"), stores);
        stored_.back().offsets.clear();
      } else {
        const Value is_busy = thread.apply("bool", "threadIdx.x < @0", {thread.count(busy)});
        store(thread, view, view, first, width, is_busy, stores);
      }
    }
    close(std::move(thread), count, std::move(stores));
  }

  /// A small tensor is done soonest by many threads, and a large one by wide accesses.
  [[nodiscard]] int64_t width_for(int64_t size, std::span<const View> views) const {
    const bool narrow = std::ranges::all_of(views, [](auto& it) { return it.item_bytes() <= 2; });
    int64_t width = size < tuning_.least_elements_for_packs                   ? 1
                    : narrow && size >= tuning_.least_elements_for_wide_packs ? 8
                                                                              : 4;
    if (std::ranges::any_of(group_, [](auto* it) { return it->window > 1; })) {
      width = std::min<int64_t>(width, 4);
    }
    while (size % width != 0) width /= 2;
    return width;
  }

  void add_elements(int64_t size, std::span<const View> views) {
    const int64_t width = width_for(size, views);
    const int64_t busy = size / width;
    Thread thread(group_, buffers_, kernel_.parameters, width);
    const Value own = thread.apply("uint32", "block * blockDim.x + threadIdx.x");
    const Value is_busy = thread.apply("bool", "@0 < @1", {own, thread.count(busy)});
    const Value place = thread.apply("uint32", "min(@0, @1 - 1)", {own, thread.count(busy)});
    const Index first = thread.indexer.add({}, thread.index_from(place, busy), width);
    std::vector<Store> stores;
    for (const View& view : views) {
      const View& leader = *std::ranges::find(views, view.sizes, &View::sizes);
      store(thread, view, leader, first, width, is_busy, stores);
    }
    close(std::move(thread), (busy + kernel_.threads - 1) / kernel_.threads, std::move(stores));
  }

  /// Stores the elements from `first` on, counted in the order in which `leader` has them in
  /// memory.
  void store(Thread& thread, const View& view, const View& leader, const Index& first,
             int64_t width, Value condition, std::vector<Store>& stores) {
    const std::vector<size_t> dims = memory_order(leader);
    std::vector<int64_t> sizes(dims.size());
    std::ranges::transform(dims, sizes.begin(), [&](size_t dim) { return view.sizes[dim]; });
    std::vector<Index> offsets;
    std::vector<Value> values;
    for (int64_t i = 0; i < width; ++i) {
      Coordinates ordered;
      thread.unflatten(first.plus(i), sizes, ordered);
      Coordinates at(view.sizes.size());
      for (size_t k = 0; k < dims.size(); ++k) at[dims[k]] = ordered[k];
      offsets.push_back(thread.offset_of(view, at));
      values.push_back(thread.read(view, at));
    }
    for (int64_t i = 0, size = 0; i < width; i += size) {
      size = offsets[i].common_factor(
          std::gcd(thread.pack_size(view, offsets[i]), offsets[i].constant));
      for (int64_t k = 1; k < size; ++k) {
        if (i + k == width || offsets[i + k] != offsets[i].plus(k)) size = 1;
      }
      stores.push_back({condition,
                        thread.pointer_to(view),
                        thread.value_of(offsets[i]),
                        {values.begin() + i, values.begin() + i + size}});
    }
    stored_.push_back({kernel_.sections.size(), view, std::move(offsets)});
    kernel_.accesses.push_back(access_to(view, buffers_, Use::Write));
  }

  void close(Thread thread, int64_t blocks, std::vector<Store> stores) {
    for (const Thread::Load& load : thread.loads()) {
      loaded_.push_back({kernel_.sections.size(), load.view, {load.offset}});
      kernel_.accesses.push_back(access_to(load.view, buffers_, Use::Read));
    }
    const Value count = thread.count(blocks);
    Section& section = kernel_.sections.emplace_back(std::move(thread).finish());
    section.blocks = count;
    section.stores = std::move(stores);
    kernel_.blocks += blocks;
    instructions_ += instructions_in(section) * static_cast<double>(blocks * kernel_.threads);
  }

  /// A group may write what it reads: in place, or where a result has an input's old block. That is
  /// safe only if each element is stored by the one thread that loads it. Spare threads repeat the
  /// last one's loads, which does no harm unless they check an index.
  void require_no_race() const {
    const bool gathers = std::ranges::count(group_, 1, &Primitive::window) > 0;
    for (const Stored& store : stored_) {
      const Access written = access_to(store.view, buffers_, Use::Write);
      for (const Stored& load : loaded_) {
        if (!meet(written, access_to(load.view, buffers_, Use::Read))) continue;
        require_fusable(!gathers && load.section == store.section &&
                        load.view.item_bytes() == store.view.item_bytes() &&
                        buffers_[load.view.buffer].address == buffers_[store.view.buffer].address &&
                        std::ranges::count(store.offsets, load.offsets[0]) > 0);
      }
    }
  }

  static double bytes_of(const View& view) {
    return static_cast<double>(
        std::min(view.span_bytes(), element_count(view.sizes) * view.item_bytes()));
  }

  [[nodiscard]] double fused_time() const {
    const double share = std::min(1.0, 1.0 * kernel_.blocks / tuning_.multiprocessors);
    return tuning_.node_us + std::max(instructions_ / tuning_.instructions_per_us / share,
                                      kernel_.blocks / tuning_.blocks_per_us);
  }

  /// Without the memory traffic that a fused kernel has too.
  [[nodiscard]] double captured_time() const {
    constexpr double kInstructionsPerElement = 24;
    double time = tuning_.node_us;
    for (const Primitive* primitive : group_) {
      double bytes = 0;
      double elements = 0;
      for (const Write& write : primitive->writes) {
        bytes += 2 * bytes_of(write.view);
        elements += static_cast<double>(element_count(write.view.sizes));
      }
      if (primitive->rows) elements = static_cast<double>(rows_->count * rows_->length);
      elements *= static_cast<double>(std::max<int64_t>(primitive->window, 1));
      time += primitive->node_count * tuning_.node_us +
              std::max(bytes / tuning_.bytes_per_us,
                       elements * kInstructionsPerElement / tuning_.instructions_per_us);
    }
    return time;
  }

  static constexpr int64_t kWarpThreads = 32;

  std::span<const Primitive* const> group_;
  std::span<const Buffer> buffers_;
  const Tuning& tuning_;
  FusedKernel kernel_;
  std::optional<Rows> rows_;
  std::vector<Stored> stored_;
  std::vector<Stored> loaded_;
  double instructions_ = 0;
};

}  // namespace

std::optional<FusedKernel> plan_kernel(std::span<const Primitive* const> group,
                                       std::span<const View> needed,
                                       std::span<const Buffer> buffers, const Tuning& tuning) {
  try {
    return KernelPlanner(group, buffers, tuning).plan(needed);
  } catch (const Unfusable&) {
    return std::nullopt;
  }
}

}  // namespace cudagraph_ext::detail
