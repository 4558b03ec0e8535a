#include "stops.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "../passes/checks.h"

namespace cudagraph_ext::detail {
namespace {

bool is_stored(const Copy& store, cudaStream_t stream) {
  uint64_t word = 0;
  read_now(stream, {store.to, &word, sizeof word}, "read a word");
  return word == store.value;
}

}  // namespace

std::string Stops::begin_read(const Progress& now, Extent source,
                              std::span<const OutsideStorage> written,
                              std::span<const Instruction> done) {
  const bool checks = !now.rng_states.empty() || done.empty() ||
                      done.back().end_node != now.nodes ||
                      !is_constant(done, {source.begin, source.end});
  on_caller_.emplace(caller_);
  turn_.emplace(*settings_.pool, caller_);
  const uint32_t read = reads_++;
  char* found = settings_.pool->mailbox() + read * Read::kMostBytes;
  const Copy to_host{pointer(source.begin), found, source.bytes()};
  if (checks) copy_now(now.stream, {&to_host, 1});

  std::vector<Copy> backups;
  for (const Copy& backup : *settings_.backups) {
    if (std::ranges::count(written, backup.from, &OutsideStorage::data) > 0)
      backups.push_back(backup);
  }
  run(now, backups);
  copy_now(caller_, {&to_host, 1});
  check(cudaStreamSynchronize(caller_), "read a value");
  std::string bytes(found, source.bytes());
  if (checks) {
    checks_.push_back({read, now.nodes, found});
    stops_.push_back({Stop::Kind::Check, now.nodes + 1});
  }
  return bytes;
}

void Stops::run(const Progress& now, std::span<const Copy> backups) {
  cudaGraph_t graph = nullptr;
  check(cudaGraphClone(&graph, now.graph), "clone the graph so far");
  const GraphHandle owner(graph);
  const ExecHandle executable = instantiate_graph(graph);
  c10::SmallVector<Copy, 4> words;
  append_positions(now.rng_states, words);
  take_back_positions(now.rng_states, {words.data(), words.size()});
  copy_now(caller_, backups);
  std::ranges::transform(backups, std::back_inserter(undo_), reversed);
  // Torch fills those words as a capture begins, on a stream that nobody can wait for until its
  // end. That may come late, but only once.
  while (true) {
    copy_now(caller_, {words.data(), words.size()});
    settings_.before_launch();
    check(cudaGraphLaunch(executable.get(), caller_), "launch the graph so far");
    if (std::ranges::all_of(words, [&](const Copy& it) { return is_stored(it, caller_); })) break;
    copy_now(caller_, undo_);
  }
}

bool Stops::feign_read(Extent source, const std::string& bytes) {
  if (checks_.empty() || checks_.back().read + 1 != reads_) return false;
  check(cudaMemcpyAsync(pointer(source.begin), bytes.data(), bytes.size(), cudaMemcpyDefault,
                        caller_),
        "set a value");
  return true;
}

void Stops::end_read() {
  const std::vector<Copy> undo = std::exchange(undo_, {});
  const auto end = c10::make_scope_exit([&] {
    turn_.reset();
    on_caller_.reset();
  });
  copy_now(caller_, undo);
}

void Stops::add_call(const Progress& now) {
  stops_.push_back({Stop::Kind::Call, now.nodes});
  at_calls_.push_back(now.rng_states);
}

void Stops::describe(Recording& recording, std::span<const Read> reads) const {
  recording.program.stops = stops_;
  recording.program = share_waits(std::move(recording.program));
  recording.checks = checks_;
  for (Check& check : recording.checks) {
    if (check.read >= reads.size()) throw CaptureError("a value that it read could not be checked");
    check.expected = reads[check.read];
  }
  for (size_t i = 0; i < at_calls_.size(); ++i) {
    const RngStates& end = i + 1 < at_calls_.size() ? at_calls_[i + 1] : recording.rng_states;
    recording.later_rng_states.push_back(drawn_between(at_calls_[i], end));
  }
  if (!at_calls_.empty()) recording.rng_states = at_calls_[0];
}

}  // namespace cudagraph_ext::detail
