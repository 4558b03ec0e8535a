#include "source.h"

#include <charconv>

#include "device_code.h"

namespace cudagraph_ext::detail {
namespace {

std::string variable(Value value) { return "v" + std::to_string(value); }

std::string expand(const Line& line) {
  std::string text;
  const char* end = line.formula.data() + line.formula.size();
  for (const char* at = line.formula.data(); at != end;) {
    const char letter = *at++;
    if (letter != '@' && letter != '$') {
      text += letter;
      continue;
    }
    size_t operand = 0;
    at = std::from_chars(at, end, operand).ptr;
    const std::string name = variable(line.operands.at(operand));
    text += letter == '@' ? name : "wide(" + name + ")";
  }
  return text;
}

/// "if (v1) store(v2 + v3, v4, v5);" and the like.
std::string for_each_store(const Section& section, const std::string& call) {
  std::string text;
  for (const Store& store : section.stores) {
    text += "      if (" + variable(store.condition) + ") " + call + variable(store.pointer) +
            " + " + variable(store.offset);
    for (const Value value : store.values) text += ", " + variable(value);
    text += ");\n";
  }
  return text;
}

std::string section_source(const Section& section) {
  const std::string blocks = expand(section.lines[section.blocks]);
  std::string text = "  if (block < " + blocks + ") {\n";
  for (const Value value : section.order) {
    const Line& line = section.lines[value];
    text += "    " + line.type + " const " + variable(value) + " = " + expand(line) + ";\n";
  }
  return text + "    if (checksum == nullptr) {\n" + for_each_store(section, "store(") +
         "    } else {\n      uint64 hash = 0;\n" +
         for_each_store(section, "hash += digest(afterwards, ") +
         "      atomicAdd(checksum, hash);\n    }\n    return;\n  }\n  block -= " + blocks + ";\n";
}

}  // namespace

std::string kernel_source(const FusedKernel& kernel) {
  constexpr uint32_t kSmallBlock = 256;
  std::string text = "extern \"C\" __global__ void __launch_bounds__(" +
                     std::to_string(kernel.threads <= kSmallBlock ? kSmallBlock : 1024) + ") " +
                     kernel.name + "(\n    uint64* checksum, bool afterwards";
  for (size_t i = 0; i < kernel.parameters.size(); ++i) {
    text += ", " + kernel.parameters[i].type + " p" + std::to_string(i);
  }
  text += ") {\n  uint32 block = blockIdx.x;\n";
  for (const Section& section : kernel.sections) text += section_source(section);
  return text + "}\n";
}

std::string with_device_code(const std::string& source) {
  const bool reduces = source.find("share(") != std::string::npos;
  return std::string(kElementwiseCode).append(reduces ? kRowCode : "").append(source);
}

}  // namespace cudagraph_ext::detail
