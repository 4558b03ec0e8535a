cmake_minimum_required(VERSION 3.24)
file(STRINGS torch_cudagraph_ext/_version.py version REGEX "^__version__")
string(REGEX MATCH "[0-9][0-9.]*[0-9]" version "${version}")
project(cudagraph_ext VERSION ${version} LANGUAGES CXX)

option(CUDAGRAPH_EXT_PYTHON "Build the Python package" ON)
option(CUDAGRAPH_EXT_TESTS "Build the C++ tests" OFF)
option(CUDAGRAPH_EXT_BENCHMARKS "Build the C++ benchmarks" OFF)
option(CMAKE_UNITY_BUILD "Compile each folder as one file" ON)
set(CUDAGRAPH_EXT_PACKAGE_DIR "${PROJECT_SOURCE_DIR}/torch_cudagraph_ext"
    CACHE PATH "The folder that receives the Python package's built files")

include(cmake/toolchain.cmake)
include(cmake/dependencies.cmake)

# Parsing torch's headers takes most of a file's time, so each folder is compiled as one file.
function(add_folders target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  foreach(folder IN LISTS ARGN)
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp ${folder}/*.cu)
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
    target_sources(${target} PRIVATE ${sources})
  endforeach()
endfunction()

# The engine. Its lowest folders compile without torch's precompiled headers.

add_library(cudagraph_ext_plain OBJECT)
add_folders(cudagraph_ext_plain csrc/ir csrc/passes csrc/passes/fusion csrc/policy)

add_library(cudagraph_ext_driver OBJECT)
add_folders(cudagraph_ext_driver csrc/driver)
target_link_libraries(cudagraph_ext_driver PRIVATE cudagraph_ext::torch)

add_library(cudagraph_ext SHARED)
add_folders(cudagraph_ext csrc/compat csrc/trace csrc/codegen csrc/capture csrc/capture/random
            csrc/exec csrc/graph csrc/wrapper csrc/wrapper/autograd csrc/wrapper/cache
            csrc/wrapper/padding csrc/wrapper/steps csrc/wrapper/toggles csrc/frontends/ops csrc/frontends/torchscript)
target_link_libraries(cudagraph_ext
  PRIVATE cudagraph_ext_plain cudagraph_ext_driver ${CMAKE_DL_LIBS}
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
  Python_add_library(_C MODULE WITH_SOABI)
  add_folders(_C csrc/frontends/python csrc/frontends/python/guards)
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
