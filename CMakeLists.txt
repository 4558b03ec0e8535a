cmake_minimum_required(VERSION 3.24)
project(cudagraph_ext VERSION 0.1.0 LANGUAGES CXX)

option(CUDAGRAPH_EXT_PYTHON "Build the Python package" ON)
option(CUDAGRAPH_EXT_TESTS "Build the C++ tests" OFF)
option(CUDAGRAPH_EXT_BENCHMARKS "Build the C++ benchmarks" OFF)
set(CUDAGRAPH_EXT_PACKAGE_DIR "${PROJECT_SOURCE_DIR}/torch_cudagraph_ext"
    CACHE PATH "The folder that receives the Python package's built files")

include(cmake/toolchain.cmake)
include(cmake/dependencies.cmake)

# The engine. Its two lowest folders compile without torch's precompiled headers.

file(GLOB plan_sources CONFIGURE_DEPENDS csrc/ir/*.cpp csrc/passes/*.cpp csrc/policy/*.cpp)
add_library(cudagraph_ext_plan OBJECT ${plan_sources})

file(GLOB driver_sources CONFIGURE_DEPENDS csrc/driver/*.cpp csrc/driver/*.cu)
add_library(cudagraph_ext_driver OBJECT ${driver_sources})
target_link_libraries(cudagraph_ext_driver PRIVATE cudagraph_ext::torch)

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS
     csrc/compat/*.cpp csrc/trace/*.cpp csrc/capture/*.cpp csrc/exec/*.cpp csrc/graph/*.cpp
     csrc/wrapper/*.cpp csrc/frontends/ops/*.cpp csrc/frontends/torchscript/*.cpp)
add_library(cudagraph_ext SHARED ${engine_sources})
target_link_libraries(cudagraph_ext
  PRIVATE cudagraph_ext_plan cudagraph_ext_driver ${CMAKE_DL_LIBS}
  PUBLIC cudagraph_ext::torch)
# Much that torch declares it does not export. That should fail here, and not at the first call.
target_link_options(cudagraph_ext PRIVATE LINKER:--no-undefined)
target_precompile_headers(cudagraph_ext PRIVATE "${PROJECT_SOURCE_DIR}/cmake/precompiled.h")
set_target_properties(cudagraph_ext PROPERTIES
  DEFINE_SYMBOL ""
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH "$ORIGIN;$ORIGIN/../torch/lib")

function(link_engine target)
  target_link_libraries(${target} PRIVATE cudagraph_ext)
  target_precompile_headers(${target} REUSE_FROM cudagraph_ext)
endfunction()

if(CUDAGRAPH_EXT_PYTHON)
  file(GLOB python_sources CONFIGURE_DEPENDS csrc/frontends/python/*.cpp)
  Python_add_library(_C MODULE WITH_SOABI ${python_sources})
  link_engine(_C)
  target_link_libraries(_C PRIVATE "${TORCH_ROOT}/lib/libtorch_python.so")
  # Symbols stay visible so that the module and the engine share their inline variables. pybind11
  # hides its own types, and GCC would warn of every class that holds one.
  target_compile_options(_C PRIVATE -Wno-attributes)
  set_target_properties(_C PROPERTIES
    DEFINE_SYMBOL ""
    BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH "$ORIGIN;$ORIGIN/../torch/lib")
  set_target_properties(_C cudagraph_ext PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${CUDAGRAPH_EXT_PACKAGE_DIR}")
  # Programs find the engine by a relative path, so a built tree can be moved.
  file(RELATIVE_PATH package_from_build "${PROJECT_BINARY_DIR}" "${CUDAGRAPH_EXT_PACKAGE_DIR}")
  set(CMAKE_BUILD_RPATH "$ORIGIN/${package_from_build}")
endif()

include(cmake/package.cmake)

if(CUDAGRAPH_EXT_TESTS)
  include(cmake/tests.cmake)
endif()

if(CUDAGRAPH_EXT_BENCHMARKS)
  file(GLOB benchmark_sources CONFIGURE_DEPENDS benchmarks/*.cpp)
  foreach(source IN LISTS benchmark_sources)
    cmake_path(GET source STEM name)
    add_executable(benchmark_${name} "${source}")
    link_engine(benchmark_${name})
  endforeach()
endif()
