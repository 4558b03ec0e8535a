#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <sstream>

#include "printable.h"
#include "text.h"

namespace cudagraph_ext::detail {
namespace {

class Printer {
 public:
  explicit Printer(const Program& program) : program_(program) {
    out_.imbue(std::locale::classic());
  }

  std::string run() {
    for (uint32_t i = 0; i < program_.buffers.size(); ++i) print_buffer(i);
    for (uint32_t i = 0; i < program_.instructions.size(); ++i) print_outermost(i);
    if (!program_.results.empty()) {
      out_ << "results";
      for (const Access& access : program_.results) print(access);
      out_ << '\n';
    }
    for (const Stop& stop : program_.stops) {
      out_ << (stop.kind == Stop::Kind::Check ? "check" : "call") << " before " << stop.node
           << '\n';
    }
    for (uint32_t i = 0; i < program_.nodes.size(); ++i) print_node(i);
    print_edges();
    return out_.str();
  }

 private:
  void print_address(uintptr_t address) { out_ << "0x" << std::hex << address << std::dec; }

  void print_buffer(uint32_t index) {
    const Buffer& buffer = program_.buffers[index];
    out_ << "buffer %" << index << " bytes " << buffer.bytes << " at ";
    print_address(buffer.address);
    if (buffer.origin == Buffer::Origin::Allocated) {
      out_ << " lives " << buffer.birth << ".." << buffer.death;
      born_[{buffer.birth, {buffer.address, buffer.address + buffer.bytes, Use::Allocate}}] = index;
    } else {
      out_ << (buffer.origin == Buffer::Origin::Host ? " host" : " outside");
    }
    out_ << (buffer.live_out ? " live_out\n" : "\n");
  }

  void print_outermost(uint32_t index) {
    const Instruction& instruction = program_.instructions[index];
    out_ << index << ": ";
    print_call(instruction);
    if (!instruction.module.empty()) print(out_ << " module ", instruction.module);
    if (!instruction.region.empty()) print(out_ << " region ", instruction.region);
    if (instruction.flops != 0) print(out_ << " flops ", instruction.flops);
    if (!instruction.understood) out_ << " opaque";
    const std::vector<Access> implied = implied_accesses(instruction, program_.buffers);
    for (const Access& access : instruction.accesses) {
      if (const auto buffer = born_.find({index, access}); buffer != born_.end()) {
        out_ << " allocates %" << buffer->second;
      } else if (!std::ranges::binary_search(implied, access)) {
        print(access);
      }
    }
    out_ << '\n';
    print_inner(instruction, 1);
  }

  void print_inner(const Instruction& instruction, size_t depth) {
    for (const Instruction& inner : instruction.inner) {
      out_ << "  " << std::string(depth, '|') << ' ';
      print_call(inner);
      out_ << '\n';
      print_inner(inner, depth + 1);
    }
  }

  void print_call(const Instruction& instruction) {
    out_ << instruction.name << (instruction.overload.empty() ? "" : ".") << instruction.overload;
    print_list(instruction.operands, "()");
    if (!instruction.results.empty()) {
      out_ << " -> ";
      print_list(instruction.results, "()");
    }
    out_ << " nodes " << instruction.first_node << ".." << instruction.end_node;
  }

  void print(const Access& access) {
    constexpr std::array kWords{" reads ", " writes ", " allocates "};
    out_ << kWords.at(static_cast<size_t>(access.use));
    print_address(access.begin);
    out_ << "..";
    print_address(access.end);
  }

  template <class Item>
  void print_list(const std::vector<Item>& items, const char* brackets) {
    out_ << brackets[0];
    for (const Item& item : items) print(out_ << (&item == items.data() ? "" : ", "), item);
    out_ << brackets[1];
  }

  void print(std::ostream& out, const Operand& operand) {
    std::visit([&](const auto& value) { print(out, value); }, operand.value);
  }

  void print(std::ostream&, const std::vector<Operand>& list) { print_list(list, "[]"); }
  static void print(std::ostream& out, std::monostate) { out << "none"; }
  static void print(std::ostream& out, bool flag) { out << (flag ? "true" : "false"); }
  static void print(std::ostream& out, int64_t number) { out << number; }

  /// The fewest digits that read back exactly, and never those of a whole number.
  static void print(std::ostream& out, double number) {
    std::array<char, 32> digits{};
    const std::string_view text(digits.data(),
                                std::to_chars(digits.begin(), digits.end(), number).ptr);
    out << text << (text.find_first_of(".en") == text.npos ? ".0" : "");
  }

  static void print(std::ostream& out, const std::string& text) {
    std::string escaped;
    for (const char letter : text) {
      if (letter == '"' || letter == '\\') escaped += '\\';
      escaped += letter;
    }
    out << '"' << printable(escaped) << '"';
  }

  void print(std::ostream& out, const View& view) {
    if (view.effect != Effect::Reads) out << (view.effect == Effect::Updates ? "inout " : "out ");
    out << '%' << view.buffer << ' ' << view.dtype;
    print_list(view.sizes, "[]");
    if (view.strides != contiguous_strides(view.sizes)) {
      out << " strides ";
      print_list(view.strides, "[]");
    }
    if (view.offset != 0) out << " offset " << view.offset;
  }

  void print_node(uint32_t index) {
    const NodeFacts& node = program_.nodes[index];
    out_ << "node " << index << ' ' << node.kind;
    if (node.blocks != 0) out_ << " blocks " << node.blocks;
    if (node.threads_per_block != 0) out_ << " threads " << node.threads_per_block;
    out_ << (node.understood ? "" : " opaque") << (node.exclusive ? " exclusive" : "")
         << (node.urgent ? " urgent" : "");
    for (const uintptr_t address : node.addresses) {
      out_ << " uses ";
      print_address(address);
    }
    out_ << '\n';
  }

  /// Edges that continue each other share a line.
  void print_edges() {
    const std::vector<Edge>& edges = program_.edges;
    for (size_t i = 0; i < edges.size(); ++i) {
      if (i == 0 || edges[i - 1].to != edges[i].from) out_ << "edges " << edges[i].from;
      out_ << " -> " << edges[i].to;
      if (i + 1 == edges.size() || edges[i].to != edges[i + 1].from) out_ << '\n';
    }
  }

  const Program& program_;
  std::map<std::pair<uint32_t, Access>, uint32_t> born_;
  std::ostringstream out_;
};

}  // namespace

std::string to_text(const Program& program) { return Printer(program).run(); }

}  // namespace cudagraph_ext::detail
