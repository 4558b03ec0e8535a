# Two test programs: the planner's, which needs neither torch nor CUDA, and the engine's.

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

file(GLOB plan_test_sources CONFIGURE_DEPENDS
     tests/ir/*_test.cpp tests/passes/*_test.cpp tests/policy/*_test.cpp)
add_executable(plan_tests ${plan_test_sources})
target_link_libraries(plan_tests PRIVATE cudagraph_ext_plan ${gtest_libraries})

file(GLOB_RECURSE engine_test_sources CONFIGURE_DEPENDS tests/*_test.cpp)
list(REMOVE_ITEM engine_test_sources ${plan_test_sources})
add_executable(engine_tests ${engine_test_sources})
link_engine(engine_tests)
target_link_libraries(engine_tests PRIVATE ${gtest_libraries})

# One process for each program, since loading torch takes longer than most tests.
foreach(program plan_tests engine_tests)
  add_test(NAME ${program} COMMAND ${program})
  set_tests_properties(${program} PROPERTIES TIMEOUT 600)
endforeach()
