# Two test programs: one for the folders that need neither torch nor CUDA, and one for the rest.

find_package(GTest QUIET)
if(NOT GTest_FOUND)
  message(STATUS "GoogleTest is not installed (Debian: libgtest-dev libgmock-dev); fetching it")
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
  FetchContent_MakeAvailable(googletest)
endif()
set(gtest_libraries GTest::gtest_main $<TARGET_NAME_IF_EXISTS:GTest::gmock>)

enable_testing()

set(recorded "${PROJECT_SOURCE_DIR}/tests/data/programs.tar.xz")
file(ARCHIVE_EXTRACT INPUT "${recorded}" DESTINATION "${PROJECT_BINARY_DIR}/programs")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${recorded}")

add_executable(plain_tests)
add_folders(plain_tests tests/ir tests/passes tests/passes/fusion tests/policy)
target_link_libraries(plain_tests PRIVATE cudagraph_ext_plain ${gtest_libraries})
target_compile_definitions(plain_tests PRIVATE
  RECORDED_PROGRAMS="${PROJECT_BINARY_DIR}/programs"
  CONTRIBUTORS_GUIDE="${PROJECT_SOURCE_DIR}/docs/contributing.md")

# Stands for an extension with many variables, and the next for its bindings.
file(CONFIGURE OUTPUT large_library.cpp CONTENT [[
static char variables[8 << 20];
extern "C" const void* last_variable() { return &variables[sizeof variables - 1]; }
static thread_local int own[2] = {1, 1};
extern "C" int* thread_local_variables() { return own; }
]])
add_library(large_library SHARED "${PROJECT_BINARY_DIR}/large_library.cpp")
file(CONFIGURE OUTPUT thin_library.cpp CONTENT [[
extern "C" const void* last_variable();
extern "C" const void* variable_of_dependency() { return last_variable(); }
]])
add_library(thin_library SHARED "${PROJECT_BINARY_DIR}/thin_library.cpp")
target_link_libraries(thin_library PUBLIC large_library)

add_executable(engine_tests)
add_folders(engine_tests tests/compat tests/trace tests/codegen tests/graph tests/wrapper/autograd
  tests/frontends/torchscript)
link_engine(engine_tests)
target_link_libraries(engine_tests PRIVATE thin_library ${gtest_libraries})
set_property(SOURCE tests/codegen/codegen_test.cpp PROPERTY COMPILE_DEFINITIONS
             RECORDED_PROGRAMS="${PROJECT_BINARY_DIR}/programs")

# One process for each program, since loading torch takes longer than most tests.
foreach(program plain_tests engine_tests)
  add_test(NAME ${program} COMMAND ${program})
  set_tests_properties(${program} PROPERTIES TIMEOUT 600)
endforeach()
