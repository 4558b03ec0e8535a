#include <algorithm>
#include <stdexcept>
#include <tuple>

#include "scanner.h"
#include "text.h"

namespace cudagraph_ext::detail {
namespace {

class Parser {
 public:
  Program run(std::string_view text) {
    for (size_t number = 1; !text.empty(); ++number) {
      const size_t end = std::min(text.find('\n'), text.size());
      in_ = {text.substr(0, end), number};
      text.remove_prefix(std::min(end + 1, text.size()));
      if (!in_.at_end()) read_line();
      if (!in_.at_end()) in_.fail("the end of the line");
    }
    for (Instruction& instruction : program_.instructions) {
      const std::vector<Access> implied = implied_accesses(instruction, program_.buffers);
      instruction.accesses.insert(instruction.accesses.end(), implied.begin(), implied.end());
      tidy(instruction.accesses);
    }
    check_ranges();
    return std::move(program_);
  }

 private:
  void read_line() {
    if (in_.take("buffer")) return read_buffer();
    if (in_.take("node")) return read_node();
    if (in_.take("edges")) return read_edges();
    if (in_.take("check")) return read_stop(Stop::Kind::Check);
    if (in_.take("call")) return read_stop(Stop::Kind::Call);
    if (in_.at("|")) return read_inner();
    if (!in_.take("results")) return read_outermost();
    while (read_access(program_.results)) {
    }
  }

  /// Things are numbered for the reader's sake, and must come in order.
  void read_ordinal(size_t expected) { in_.expect(std::to_string(expected)); }

  template <class Integer>
  std::pair<Integer, Integer> read_range() {
    const auto begin = in_.integer<Integer>();
    in_.expect("..");
    const auto end = in_.integer<Integer>();
    if (end < begin) in_.fail("a range that does not end before it begins");
    return {begin, end};
  }

  uint32_t read_buffer_number() {
    const auto number = in_.integer<uint32_t>();
    if (number >= program_.buffers.size()) in_.fail("a buffer that is declared above");
    return number;
  }

  void read_buffer() {
    in_.expect("%");
    read_ordinal(program_.buffers.size());
    Buffer& buffer = program_.buffers.emplace_back();
    in_.expect("bytes");
    buffer.bytes = in_.integer<uint64_t>();
    in_.expect("at");
    buffer.address = in_.integer<uintptr_t>();
    if (in_.take("host")) {
      buffer.origin = Buffer::Origin::Host;
    } else if (in_.take("outside")) {
      buffer.origin = Buffer::Origin::Outside;
    } else {
      in_.expect("lives");
      std::tie(buffer.birth, buffer.death) = read_range<uint32_t>();
    }
    buffer.live_out = in_.take("live_out");
  }

  void read_outermost() {
    read_ordinal(program_.instructions.size());
    in_.expect(":");
    Instruction& instruction = program_.instructions.emplace_back(read_call());
    if (in_.take("module")) instruction.module = in_.quoted();
    if (in_.take("region")) instruction.region = in_.quoted();
    if (in_.take("flops")) instruction.flops = in_.real();
    instruction.understood = !in_.take("opaque");
    while (read_access(instruction.accesses)) {
    }
  }

  void read_inner() {
    std::vector<Instruction>* level = &program_.instructions;
    while (in_.take("|")) {
      if (level->empty()) in_.fail("an instruction above this inner one");
      level = &level->back().inner;
    }
    level->push_back(read_call());
  }

  Instruction read_call() {
    Instruction instruction;
    instruction.name = in_.word(":");
    if (in_.take(".")) instruction.overload = in_.word();
    const auto operand = [&] { return read_operand(); };
    instruction.operands = read_list<Operand>("(", ")", operand);
    if (in_.take("->")) instruction.results = read_list<Operand>("(", ")", operand);
    in_.expect("nodes");
    std::tie(instruction.first_node, instruction.end_node) = read_range<uint32_t>();
    return instruction;
  }

  bool read_access(std::vector<Access>& accesses) {
    Access access;
    if (in_.take("writes")) {
      access.use = Use::Write;
    } else if (in_.take("allocates")) {
      access.use = Use::Allocate;
    } else if (!in_.take("reads")) {
      return false;
    }
    if (in_.take("%")) {
      const Buffer& buffer = program_.buffers[read_buffer_number()];
      access.begin = buffer.address;
      access.end = buffer.address + buffer.bytes;
    } else {
      std::tie(access.begin, access.end) = read_range<uintptr_t>();
    }
    accesses.push_back(access);
    return true;
  }

  template <class Item, class Read>
  std::vector<Item> read_list(std::string_view open, std::string_view close, const Read& read) {
    in_.expect(open);
    std::vector<Item> items;
    while (!in_.take(close)) {
      if (!items.empty()) in_.expect(",");
      items.push_back(read());
    }
    return items;
  }

  Operand read_operand() {
    if (in_.take("none")) return {};
    if (in_.take("true")) return {true};
    if (in_.take("false")) return {false};
    if (in_.take("inout")) return {read_view(Effect::Updates)};
    if (in_.take("out")) return {read_view(Effect::Overwrites)};
    if (in_.at("%")) return {read_view(Effect::Reads)};
    if (in_.at("\"")) return {in_.quoted()};
    if (in_.at("[")) return {read_list<Operand>("[", "]", [&] { return read_operand(); })};
    if (in_.at_integer()) return {in_.integer<int64_t>()};
    return {in_.real()};
  }

  View read_view(Effect effect) {
    const auto integer = [&] { return in_.integer<int64_t>(); };
    in_.expect("%");
    View view{.buffer = read_buffer_number(), .effect = effect};
    view.dtype = in_.word();
    view.sizes = read_list<int64_t>("[", "]", integer);
    view.strides = in_.take("strides") ? read_list<int64_t>("[", "]", integer)
                                       : contiguous_strides(view.sizes);
    if (view.strides.size() != view.sizes.size()) in_.fail("as many strides as sizes");
    if (in_.take("offset")) view.offset = integer();
    return view;
  }

  void read_node() {
    read_ordinal(program_.nodes.size());
    NodeFacts& node = program_.nodes.emplace_back();
    node.kind = in_.word();
    if (in_.take("blocks")) node.blocks = in_.integer<uint64_t>();
    if (in_.take("threads")) node.threads_per_block = in_.integer<uint32_t>();
    node.understood = !in_.take("opaque");
    node.exclusive = in_.take("exclusive");
    node.urgent = in_.take("urgent");
    while (in_.take("uses")) node.addresses.push_back(in_.integer<uintptr_t>());
  }

  void read_stop(Stop::Kind kind) {
    in_.expect("before");
    program_.stops.push_back({kind, in_.integer<uint32_t>()});
  }

  void read_edges() {
    const auto read_end = [&] {
      const auto node = in_.integer<uint32_t>();
      if (node >= program_.nodes.size()) in_.fail("a node that is declared above");
      return node;
    };
    for (uint32_t from = read_end(); in_.take("->"); from = program_.edges.back().to) {
      program_.edges.push_back({from, read_end()});
    }
  }

  void check_ranges() const {
    const auto lacks_nodes = [&](const Instruction& it) {
      return it.end_node > program_.nodes.size();
    };
    if (!program_.nodes.empty() && std::ranges::any_of(program_.instructions, lacks_nodes)) {
      throw std::invalid_argument("a program's instruction has a node that is not declared");
    }
    const auto outlives = [&](const Buffer& it) { return it.death > program_.instructions.size(); };
    if (std::ranges::any_of(program_.buffers, outlives)) {
      throw std::invalid_argument("a program's buffer lives beyond its last instruction");
    }
  }

  Program program_;
  Scanner in_{"", 0};
};

}  // namespace

Program parse(std::string_view text) { return Parser().run(text); }

}  // namespace cudagraph_ext::detail
