#include "saved_options.h"

#include <array>
#include <charconv>
#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "../../driver/error.h"

namespace cudagraph_ext::detail {
namespace {

// Version 3 has these fields, in this order; those in brackets may be absent:
//   [name] warmup strict [max_graphs] [max_memory] optimize fuse attributes
// then, for each attribute:
//   attribute x y z [kind] [op] [module] [region] [kernel] [index]
// then `pads`, and for each pad:
//   dim, any number of `size`, arguments, and for each of those: [argument] position value
// Version 2 has no `fuse`. Version 1 also always has max_graphs, and ends before `pads`.
constexpr int64_t kFormatVersion = 3;

constexpr std::array kWordKeys = {"x", "y", "z"};

/// Takes fields off the front of a list. Throws `std::invalid_argument`.
class Reader {
 public:
  explicit Reader(std::span<const std::string> fields) : rest_(fields) {}

  std::optional<std::string> text(const std::string& key) {
    if (rest_.empty() || !rest_.front().starts_with(key + "=")) return std::nullopt;
    std::string value = rest_.front().substr(key.size() + 1);
    rest_ = rest_.subspan(1);
    return value;
  }

  template <class Number = int64_t>
  std::optional<Number> optional_number(const std::string& key) {
    const auto digits = text(key);
    if (!digits) return std::nullopt;
    Number number = 0;
    const char* end = digits->data() + digits->size();
    const auto parsed = std::from_chars(digits->data(), end, number);
    if (parsed.ec != std::errc() || parsed.ptr != end) {
      throw std::invalid_argument("'" + key + "' cannot be '" + *digits + "'");
    }
    return number;
  }

  template <class Number = int64_t>
  Number number(const std::string& key) {
    if (const auto found = optional_number<Number>(key)) return *found;
    throw std::invalid_argument("'" + key + "' is missing");
  }

  bool flag(const std::string& key) {
    const int64_t value = number(key);
    if (value != 0 && value != 1) throw std::invalid_argument("'" + key + "' must be 0 or 1");
    return value == 1;
  }

  void finish() const {
    if (!rest_.empty()) throw std::invalid_argument("'" + rest_.front() + "' is out of place");
  }

 private:
  std::span<const std::string> rest_;
};

Pad read_pad(Reader& reader) {
  Pad pad{.dim = reader.number("dim")};
  while (const auto size = reader.optional_number("size")) pad.sizes.push_back(*size);
  for (auto left = reader.number<uint32_t>("arguments"); left > 0; --left) {
    pad.arguments.push_back(
        {reader.text("argument"), reader.number("position"), reader.number<double>("value")});
  }
  return pad;
}

GraphedOptions read(int64_t version, Reader reader) {
  GraphedOptions options;
  options.name = reader.text("name");
  options.warmup = reader.number("warmup");
  options.strict = reader.flag("strict");
  options.max_graphs =
      version == 1 ? reader.number("max_graphs") : reader.optional_number("max_graphs");
  options.max_memory = reader.optional_number("max_memory");
  options.optimize = reader.flag("optimize");
  options.fuse = version < 3 || reader.flag("fuse");
  for (auto left = reader.number<uint32_t>("attributes"); left > 0; --left) {
    const int64_t kind = reader.number("attribute");
    std::array<int32_t, 3> words{};
    for (size_t i = 0; i < words.size(); ++i) words[i] = reader.number<int32_t>(kWordKeys[i]);
    NodeFilter filter;
    for (const auto& [key, member] : kTextFilters) filter.*member = reader.text(key);
    filter.index = reader.optional_number("index");
    options.attributes.emplace_back(std::move(filter), AttributeCodec::decode(kind, words));
  }
  for (auto left = version == 1 ? 0 : reader.number<uint32_t>("pads"); left > 0; --left) {
    options.pad.push_back(read_pad(reader));
  }
  reader.finish();
  options.validate();
  return options;
}

}  // namespace

SavedOptions save_options(const GraphedOptions& options) {
  std::vector<std::string> fields;
  auto text = [&](const std::string& key, const std::optional<std::string>& value) {
    if (value) fields.push_back(key + "=" + *value);
  };
  auto number = [&](const std::string& key, std::optional<int64_t> value) {
    if (value) text(key, std::to_string(*value));
  };

  text("name", options.name);
  number("warmup", options.warmup);
  number("strict", options.strict);
  number("max_graphs", options.max_graphs);
  number("max_memory", options.max_memory);
  number("optimize", options.optimize);
  number("fuse", options.fuse);
  number("attributes", std::ssize(options.attributes));
  for (const auto& [filter, attribute] : options.attributes) {
    number("attribute", static_cast<int64_t>(attribute.attribute()));
    const auto words = AttributeCodec::words(attribute);
    for (size_t i = 0; i < words.size(); ++i) number(kWordKeys[i], words[i]);
    for (const auto& [key, member] : kTextFilters) text(key, filter.*member);
    number("index", filter.index);
  }
  number("pads", std::ssize(options.pad));
  for (const Pad& pad : options.pad) {
    number("dim", pad.dim);
    for (const int64_t size : pad.sizes) number("size", size);
    number("arguments", std::ssize(pad.arguments));
    for (const Pad::Argument& argument : pad.arguments) {
      text("argument", argument.name);
      number("position", argument.position);
      std::array<char, 32> digits{};
      std::to_chars(digits.data(), &digits.back(), argument.value);
      text("value", digits.data());
    }
  }
  return {kFormatVersion, std::move(fields)};
}

GraphedOptions restore_options(const SavedOptions& saved) {
  const auto& [version, fields] = saved;
  const std::string format = "format version " + std::to_string(version);
  if (version > kFormatVersion) {
    throw GraphError("cannot load this model: it was saved in cudagraph_ext's " + format +
                     ", and this release reads up to version " + std::to_string(kFormatVersion) +
                     ". Upgrade cudagraph_ext, or export the model again with this release.");
  }
  try {
    if (version < 1) throw std::invalid_argument("there is no " + format);
    return read(version, Reader(fields));
  } catch (const std::invalid_argument& error) {
    throw GraphError(
        std::string("cannot load this model: its cudagraph_ext options are damaged (") +
        error.what() + "). Export it again with cg.script.");
  }
}

}  // namespace cudagraph_ext::detail
