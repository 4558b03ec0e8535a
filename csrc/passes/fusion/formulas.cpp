// The arithmetic of torch's elementwise kernels.
//
// Torch's compiler joins a product and a sum within an operator, and never across two. So `mul`,
// `add` and `sub` round by themselves, and every `fma` is spelled out as its machine code has it.

#include <algorithm>
#include <array>
#include <cmath>

#include "../../ir/words.h"
#include "dtypes.h"
#include "thread.h"
#include "views.h"

namespace cudagraph_ext::detail {
namespace {

/// The dtypes that a formula holds for, and what it gives.
enum class Domain : uint8_t {
  Floats,
  Float32,
  Numbers,
  Integers,  ///< With bool, as in all below.
  All,
  Predicate,   ///< It gives a bool.
  Conversion,  ///< It works in its result's dtype.
};

struct Formula {
  std::string_view name;  ///< With the variant, if `variant_of` has one.
  Domain domain;
  /// A letter for each operand. Tensors are converted to the operands' common dtype.
  ///   t  a tensor, or a number in the type that torch computes in
  ///   c  a tensor, or a number in the common dtype
  ///   s  a number as for t, and r as for c, with no say in the common dtype
  ///   i  the reciprocal of a number, taken before it is rounded
  ///   b  a tensor as bool
  ///   -  not needed, and not counted in the text
  std::string_view roles;
  /// As in a `Line`. `T` is the common dtype, and `like(@0, x)` is x rounded to that of operand 0.
  std::string_view text;
};

using enum Domain;

constexpr auto kFormulas = std::to_array<Formula>({
    {"copy", Conversion, "-c-", "@0"},
    {"fill", Conversion, "-c", "@0"},
    {"zero", Conversion, "-", "0"},

    {"add", All, "tts", "madd($2, $1, $0)"},
    {"sub", Numbers, "tts", "madd(neg($2), $1, $0)"},
    {"mul", All, "tt", "mul($0, $1)"},
    {"div", Floats, "tt", "$0 / $1"},
    {"div by a number", Floats, "ti", "mul($0, $1)"},
    {"neg", Numbers, "t", "neg($0)"},
    {"abs", Numbers, "t", "magnitude($0)"},
    {"sign", Numbers, "t", "(0 < $0) - ($0 < 0)"},
    {"addcmul", Floats, "ttts", "madd($3, mul($1, $2), $0)"},
    {"addcmul 1", Floats, "ttt-", "madd($1, $2, $0)"},
    {"addcdiv", Floats, "ttts", "madd($3, $1 / $2, $0)"},
    {"lerp", Floats, "ttt",
     "fabs($2) < 0.5f ? madd($2, sub($1, $0), $0) : madd(-sub($1, $0), add(-$2, 1), $1)"},

    {"pow", Float32, "ts", "pow($0, $1)"},
    {"pow 2", Floats, "t-", "mul($0, $0)"},
    {"pow 3", Floats, "t-", "mul(like(@0, mul($0, $0)), $0)"},
    {"pow 0.5", Floats, "t-", "sqrt($0)"},
    {"pow -0.5", Floats, "t-", "rsqrt($0)"},
    {"pow -1", Floats, "t-", "1 / $0"},
    {"pow -2", Floats, "t-", "1 / like(@0, mul($0, $0))"},
    {"reciprocal", Floats, "t", "1 / $0"},
    {"sqrt", Floats, "t", "sqrt($0)"},
    {"rsqrt", Floats, "t", "rsqrt($0)"},
    {"exp", Floats, "t", "exp($0)"},
    {"expm1", Floats, "t", "expm1($0)"},
    {"log", Floats, "t", "log($0)"},
    {"log1p", Floats, "t", "log1p($0)"},
    {"log2", Floats, "t", "log2($0)"},
    {"log10", Floats, "t", "log10($0)"},
    {"sin", Floats, "t", "sin($0)"},
    {"cos", Floats, "t", "cos($0)"},
    {"erf", Floats, "t", "erf($0)"},
    {"floor", Floats, "t", "floor($0)"},
    {"ceil", Floats, "t", "ceil($0)"},
    {"trunc", Floats, "t", "trunc($0)"},
    {"round", Floats, "t", "nearbyint($0)"},

    {"tanh", Floats, "t", "tanh($0)"},
    {"tanh_backward", Float32, "tt", "mul($0, madd(-$1, $1, 1))"},
    {"tanh_backward in 16 bits", Floats, "tt", "mul($0, like(@0, add(-like(@0, mul($1, $1)), 1)))"},
    {"sigmoid", Floats, "t", "sigmoid($0)"},
    {"sigmoid_backward", Floats, "tt", "mul(like(@0, mul($0, like(@0, add(-$1, 1)))), $1)"},
    {"silu", Floats, "t", "$0 / add(exp(-$0), 1)"},
    {"silu_backward", Floats, "tt", "mul(mul($0, sigmoid($1)), madd($1, add(-sigmoid($1), 1), 1))"},
    {"gelu none", Floats, "t-", "mul(mul($0, 0.5), add(erf(mul($0, kRootOfHalf)), 1))"},
    {"gelu tanh", Floats, "t-", "mul(mul($0, 0.5), add(gelu_tanh($0), 1))"},
    {"gelu_backward none", Floats, "tt-",
     "mul($0, madd(add(erf(mul($1, kRootOfHalf)), 1), 0.5,"
     " mul($1, mul(exp(mul(mul($1, -0.5), $1)), kRootOfTwoOverPi / 2))))"},
    {"gelu_backward tanh", Floats, "tt-",
     "mul($0, madd(add(gelu_tanh($1), 1), 0.5,"
     " mul(mul(madd(mul($1, $1), mul(like($1, kGeluCubic), 3), 1), kRootOfTwoOverPi),"
     " mul(mul($1, 0.5), madd(-gelu_tanh($1), gelu_tanh($1), 1)))))"},
    {"hardsigmoid", Floats, "t", "mul(relu6(add($0, 3)), 1.0f / 6.0f)"},
    {"hardsigmoid_backward", Floats, "tt", "$1 > -3 && $1 < 3 ? mul($0, 1.0f / 6.0f) : 0"},
    {"hardswish", Floats, "t", "mul(mul($0, relu6(add($0, 3))), 1.0f / 6.0f)"},
    {"hardswish_backward", Floats, "tt", "$1 <= -3 ? 0 : $1 < 3 ? mul($0, add($1 / 3, 0.5)) : $0"},
    {"hardtanh_backward", Floats, "ttss", "$1 <= $2 || $1 >= $3 ? 0 : $0"},
    {"leaky_relu", Floats, "ts", "$0 > 0 ? $0 : mul($0, $1)"},
    {"leaky_relu_backward", Floats, "tts-", "$1 > 0 ? $0 : mul($0, $2)"},
    {"softplus", Floats, "tss", "mul($0, $1) > $2 ? $0 : log1p(exp(mul($0, $1))) / $1"},
    {"threshold", Floats, "trr", "$0 <= $1 ? @2 : @0"},
    {"threshold_backward", Floats, "ttr", "$1 <= $2 ? cast<T>(0) : @0"},
    {"native_dropout_backward", Floats, "tbs", "mul(mul($0, @1), $2)"},

    {"clamp_min", Numbers, "ts", "$0 != $0 ? @0 : cast<T>(larger($0, $1))"},
    {"clamp_max", Numbers, "ts", "$0 != $0 ? @0 : cast<T>(smaller($0, $1))"},
    {"clamp", Numbers, "tss", "$0 != $0 ? @0 : cast<T>(smaller(larger($0, $1), $2))"},
    {"clamp min", Numbers, "ts-", "$0 != $0 ? @0 : cast<T>(larger($0, $1))"},
    {"clamp max", Numbers, "t-s", "$0 != $0 ? @0 : cast<T>(smaller($0, $1))"},
    {"maximum", All, "cc", "$0 != $0 ? @0 : $1 != $1 ? @1 : cast<T>(larger($0, $1))"},
    {"minimum", All, "cc", "$0 != $0 ? @0 : $1 != $1 ? @1 : cast<T>(smaller($0, $1))"},
    {"where", All, "bcc", "@0 ? @1 : @2"},
    {"masked_fill", All, "tbr", "@1 ? @2 : @0"},

    {"eq", Predicate, "cc", "$0 == $1"},
    {"ne", Predicate, "cc", "$0 != $1"},
    {"lt", Predicate, "cc", "$0 < $1"},
    {"le", Predicate, "cc", "$0 <= $1"},
    {"gt", Predicate, "cc", "$0 > $1"},
    {"ge", Predicate, "cc", "$0 >= $1"},
    {"isneginf", Predicate, "t", "$0 == -infinity()"},
    {"isposinf", Predicate, "t", "$0 == infinity()"},
    {"logical_not", Predicate, "t", "!$0"},
    {"logical_and", Predicate, "cc", "$0 && $1"},
    {"logical_or", Predicate, "cc", "$0 || $1"},
    {"bitwise_not", Integers, "t", "flip($0)"},
    {"bitwise_and", Integers, "cc", "$0 & $1"},
    {"bitwise_or", Integers, "cc", "$0 | $1"},
    {"bitwise_xor", Integers, "cc", "$0 ^ $1"},
});

std::optional<double> number_in(const Operand& operand) {
  if (const auto* whole = std::get_if<int64_t>(&operand.value)) return static_cast<double>(*whole);
  if (const auto* flag = std::get_if<bool>(&operand.value)) return *flag ? 1 : 0;
  const auto* real = std::get_if<double>(&operand.value);
  return real == nullptr ? std::nullopt : std::optional(*real);
}

/// For an operator that chooses among kernels by its operands.
std::string variant_of(const Invocation& call) {
  if (call.operands.empty()) return "";
  const Operand& last = call.operands.back();
  const std::optional<double> number = number_in(last);
  if (const auto* word = std::get_if<std::string>(&last.value)) return " " + *word;
  if (call.name == "div" && number) return " by a number";
  if (call.name == "addcmul" && number == 1) return " 1";
  if (call.name == "clamp") return !call.has(1) ? " max" : !call.has(2) ? " min" : "";
  if (call.name == "tanh_backward" && is_16_bit_float(call.result().dtype)) return " in 16 bits";
  if (call.name != "pow" || !number) return "";
  for (const auto& [exponent, word] : {std::pair{0.0, " 0"},
                                       {1, " 1"},
                                       {2, " 2"},
                                       {3, " 3"},
                                       {0.5, " 0.5"},
                                       {-0.5, " -0.5"},
                                       {-1, " -1"},
                                       {-2, " -2"}}) {
    if (static_cast<float>(*number) != exponent) continue;
    require_fusable(*number == exponent);  // Some are compared before rounding, and some after.
    return word;
  }
  return "";
}

bool holds_for(Domain domain, std::string_view dtype) {
  const Category category = category_of(dtype);
  switch (domain) {
    case Floats:
      return category == Category::Floating;
    case Float32:
      return dtype == "float32";
    case Numbers:
      return category > Category::Boolean;
    case Integers:
      return category == Category::Boolean || category == Category::Integer;
    default:
      return category != Category::Unknown;
  }
}

std::string common_dtype(const Formula& formula, const Invocation& call) {
  const bool is_results = formula.domain != Predicate && !call.has_destination;
  if (is_results || formula.domain == Conversion) return call.result().dtype;
  std::vector<const Operand*> counted;
  for (size_t i = 0; i < formula.roles.size(); ++i) {
    if (std::string_view("tci").find(formula.roles[i]) != std::string_view::npos) {
      counted.push_back(&call.operands[i]);
    }
  }
  return promote(counted);
}

bool suits(char role, const Operand& operand) {
  const bool is_tensor = std::holds_alternative<View>(operand.value);
  const std::optional<double> number = number_in(operand);
  if (role == 's' || role == 'r' || role == 'i') return number && !std::isnan(*number);
  return role == '-' || is_tensor || (number && role != 'b');
}

/// Torch may wrap, refuse, ignore or promote a number that an integer dtype does not hold.
bool holds_numbers(const Formula& formula, const Invocation& call, std::string_view dtype) {
  if (category_of(dtype) != Category::Integer || formula.domain == Conversion) return true;
  const double count = std::exp2(8 * View{.dtype = std::string(dtype)}.item_bytes());
  const double least = dtype == "uint8" ? 0 : -count / 2;
  return std::ranges::equal(formula.roles, call.operands, [&](char role, const Operand& operand) {
    const std::optional<double> number = number_in(operand);
    return !number || role == 't' ||
           (!std::holds_alternative<double>(operand.value) && *number >= least &&
            *number < least + count);
  });
}

Value take(Thread& thread, char role, const Operand& operand, const std::string& dtype,
           const Coordinates& at) {
  if (const auto* view = std::get_if<View>(&operand.value)) {
    return thread.cast(thread.read(*view, at), role == 'b' ? "bool" : dtype);
  }
  if (role != 'i')
    return thread.number(operand, role == 'c' || role == 'r' ? dtype : widened(dtype));
  return thread.number({1 / number_in(operand).value()}, widened(dtype));
}

}  // namespace

std::optional<Primitive> lift_elementwise(const Invocation& call) {
  const auto* formula = std::ranges::find(kFormulas, call.name + variant_of(call), &Formula::name);
  if (formula == kFormulas.end() || !std::ranges::equal(formula->roles, call.operands, suits)) {
    return std::nullopt;
  }
  const std::string dtype = common_dtype(*formula, call);
  if (!holds_for(formula->domain, dtype) || !holds_numbers(*formula, call, dtype)) {
    return std::nullopt;
  }
  std::string text(formula->text);
  if (const size_t at = text.find("<T>"); at != std::string::npos) text.replace(at + 1, 1, dtype);
  const std::string type = formula->domain == Predicate ? "bool" : dtype;
  const auto element = [roles = formula->roles, text = "cast<" + type + ">(" + text + ")", type,
                        dtype, operands = std::vector(call.operands.begin(), call.operands.end())](
                           Thread& thread, const Coordinates& at) {
    std::vector<Value> values;
    for (size_t i = 0; i < roles.size(); ++i) {
      if (roles[i] != '-') values.push_back(take(thread, roles[i], operands[i], dtype, at));
    }
    return thread.apply(type, text, std::move(values));
  };
  return Primitive{{{call.result(), element}}};
}

}  // namespace cudagraph_ext::detail
