#include "../../csrc/compat/call_stubs.h"

#include <gtest/gtest.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <utility>

namespace cudagraph_ext::detail {
namespace {

class CallStubs : public testing::Test {
 protected:
  template <class Function>
  static Function* through_stub(Function* function, const char* name = "function") {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<Function*>(stub_for(reinterpret_cast<uintptr_t>(function), name));
  }

  void SetUp() override { displaced_ = on_stub_call.exchange(listen); }
  void TearDown() override { on_stub_call = displaced_; }

  static inline std::string heard;
  static inline uintptr_t heard_caller = 0;

 private:
  /// It uses every register that can hold an argument.
  static void listen(const char* name, uintptr_t caller) {
    std::array<char, 256> text{};
    std::snprintf(text.data(), text.size(), "%s %d %d %d %d %d %f %f %f %f %f %f %f %f", name, 0, 0,
                  0, 0, 0, 0., 0., 0., 0., 0., 0., 0., 0.);
    heard = name;
    heard_caller = caller;
    errno = EDOM;
  }

  decltype(&listen) displaced_ = nullptr;
};

std::array<long double, 3> large_result(long double value) { return {value, 2 * value, 3 * value}; }
std::pair<int, uintptr_t> error_and_caller() {
  return {errno, reinterpret_cast<uintptr_t>(__builtin_return_address(0))};
}
void fail_loudly() { throw std::range_error("thrown"); }

TEST_F(CallStubs, PassOnArgumentsInRegistersAndOnTheStack) {
  std::array<char, 64> text{};
  through_stub(&std::snprintf, "snprintf")(text.data(), text.size(),
                                           "%d%d%d%d%d%d%d %g%g%g%g%g%g%g%g%g", 1, 2, 3, 4, 5, 6, 7,
                                           1., 2., 3., 4., 5., 6., 7., 8., 9.);
  EXPECT_STREQ(text.data(), "1234567 123456789");
  EXPECT_EQ(heard, "snprintf");
  EXPECT_EQ(through_stub(large_result)(1.5), large_result(1.5));
}

TEST_F(CallStubs, LeaveNoTraceInErrnoOrOnTheStack) {
  auto* stub = through_stub(error_and_caller);
  errno = ERANGE;
  const auto [error, caller] = stub();
  EXPECT_EQ(error, ERANGE);
  EXPECT_EQ(caller, heard_caller);
  EXPECT_THROW(through_stub(fail_loudly)(), std::range_error);
}

TEST_F(CallStubs, AreOneForEachFunction) {
  EXPECT_EQ(through_stub(fail_loudly), through_stub(fail_loudly));
  EXPECT_TRUE(is_stub(reinterpret_cast<uintptr_t>(through_stub(fail_loudly))));
  EXPECT_FALSE(is_stub(reinterpret_cast<uintptr_t>(fail_loudly)));
}

}  // namespace
}  // namespace cudagraph_ext::detail
