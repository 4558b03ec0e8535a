// Prints how long the overlap planner takes on made-up traces of growing size. It needs no GPU.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <initializer_list>
#include <vector>

#include "../csrc/passes/passes.h"

namespace {

using namespace cudagraph_ext::detail;

constexpr uintptr_t kBlock = 1 << 16;

Access block(uintptr_t index, Use use) { return {index * kBlock, (index + 1) * kBlock, use}; }

/// Three branches and a join, over and over, in a few dozen blocks that are reused.
Instruction layers(uint32_t i, uint32_t count) {
  const auto output = [&](uint32_t back, Use use) { return block((i + 48 - back) % 48, use); };
  Instruction op;
  op.accesses = {output(0, Use::Allocate), block(48 + i % (count / 2), Use::Read)};
  if (i % 4 < 3) {
    op.accesses.push_back(output(i % 4 + 1, Use::Read));
    op.flops = 1e8;
  } else {
    for (const uint32_t back : {1, 2, 3}) op.accesses.push_back(output(back, Use::Read));
  }
  return op;
}

Instruction layers_with_barriers(uint32_t i, uint32_t count) {
  Instruction op = layers(i, count);
  op.understood = i % 8 != 7;
  return op;
}

Instruction independent(uint32_t i, uint32_t /*count*/) {
  Instruction op;
  op.accesses = {block(i, Use::Allocate)};
  return op;
}

/// The most dependencies there can be: a thousand write a slice each, and a thousand read them all.
Instruction all_to_all(uint32_t i, uint32_t /*count*/) {
  Instruction op;
  op.accesses = {i % 2000 < 1000 ? block(i % 2000, Use::Write) : Access{0, 1000 * kBlock}};
  return op;
}

double planning_ms(Instruction (*make)(uint32_t, uint32_t), uint32_t count) {
  Program program;
  for (uint32_t i = 0; i < count; ++i) {
    Instruction& op = program.instructions.emplace_back(make(i, count));
    op.first_node = i;
    op.end_node = i + 1;
    if (i > 0) program.edges.push_back({i - 1, i});
  }
  program.nodes.assign(count, {.blocks = 32, .threads_per_block = 256});
  std::vector<double> times;
  for (int run = 0; run < 5; ++run) {
    const auto start = std::chrono::steady_clock::now();
    if (improve(program).edges == program.edges) std::puts("(no plan)");
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    times.push_back(time.count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void print_row(const char* name, Instruction (*make)(uint32_t, uint32_t)) {
  std::printf("| %s | %.1f | %.1f |\n", name, planning_ms(make, 4'000), planning_ms(make, 40'000));
}

}  // namespace

int main() {
  std::puts("| trace | 4,000 nodes (median ms) | 40,000 nodes (median ms) |\n|---|---|---|");
  print_row("branching layers", layers);
  print_row("the same, a barrier every 8 nodes", layers_with_barriers);
  print_row("all independent", independent);
  print_row("all to all", all_to_all);
}
