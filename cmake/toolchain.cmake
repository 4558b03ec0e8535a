# Compilers and their flags.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

find_package(CUDAToolkit 12.6 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(FATAL_ERROR
    "The CUDA Toolkit (12.6 or later) was not found. Install it from "
    "https://developer.nvidia.com/cuda-downloads, and put nvcc on PATH or pass "
    "-DCUDAToolkit_ROOT=/path/to/cuda. Building needs no GPU.")
endif()
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # The kernels are tiny, so every generation gets machine code, and later ones get PTX.
  set(CMAKE_CUDA_ARCHITECTURES all-major CACHE STRING "CUDA architectures")
endif()
enable_language(CUDA)
# The runtime comes with torch: see locate_torch.cmake.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)

if(CMAKE_VERSION VERSION_LESS 3.25.2)
  # These releases do not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

# RecordFunction's layout depends on NDEBUG, and torch is released with it.
add_compile_definitions(NDEBUG)
# Programs get -fPIC too, or they could not share the precompiled header.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-fPIC;-fno-semantic-interposition;-Wall;-Wextra>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fPIC,-Wall,-Wextra>")
foreach(language CXX CUDA)
  string(REPLACE "-O3" "-O2" CMAKE_${language}_FLAGS_RELEASE "${CMAKE_${language}_FLAGS_RELEASE}")
endforeach()

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  # Without these settings ccache passes over every file that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      "${CMAKE_COMMAND}" -E env CCACHE_SLOPPINESS=pch_defines,time_macros "${CCACHE_PROGRAM}")
  if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fpch-preprocess>")
  endif()
endif()
