# Defines cudagraph_ext::torch, for this build and for the installed package. torch's own
# find_package(Torch) enables the CUDA language, probes for a GPU and changes the caller's flags,
# and a program that only runs a model needs none of that.

# Sets TORCH_ROOT, unless it is set, to the folder that holds torch's include/ and lib/. Takes
# find_path's HINTS and PATHS.
macro(cudagraph_ext_find_torch)
  # The suffix serves torch.utils.cmake_prefix_path, which is <root>/share/cmake.
  find_path(TORCH_ROOT lib/libtorch_cpu.so ${ARGN} PATH_SUFFIXES ../..
            DOC "The folder of LibTorch, or of Python's torch package")
endmacro()

# Makes the users of `target` load these libraries even if they name nothing in them. As separate
# link items the flags would be merged and moved.
function(cudagraph_ext_link_always target)
  list(JOIN ARGN "\" \"" libraries)
  target_link_options(${target} INTERFACE
    "SHELL:-Wl,--push-state,--no-as-needed \"${libraries}\" -Wl,--pop-state")
  target_link_libraries(${target} INTERFACE ${ARGN})
endfunction()

# Imports the torch in `root` and sets CUDAGRAPH_EXT_TORCH_VERSION. CUDAToolkit must be found.
function(cudagraph_ext_import_torch root)
  if(NOT EXISTS "${root}/lib/libtorch_cpu.so")
    message(FATAL_ERROR
      "LibTorch was not found. Add its folder to CMAKE_PREFIX_PATH, or pass "
      "-DTORCH_ROOT=/path/to/libtorch. The folder of Python's torch package serves too.")
  endif()
  if(NOT EXISTS "${root}/lib/libtorch_cuda.so")
    message(FATAL_ERROR
      "The torch in ${root} was built without CUDA. Install a CUDA build from "
      "https://pytorch.org/get-started/locally/; it also works on a machine with no GPU.")
  endif()

  file(STRINGS "${root}/share/cmake/Torch/TorchConfigVersion.cmake" line
       REGEX "PACKAGE_VERSION \"" LIMIT_COUNT 1)
  string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${line}")
  set(CUDAGRAPH_EXT_TORCH_VERSION "${version}" PARENT_SCOPE)
  if(TARGET cudagraph_ext::torch)
    return()
  endif()

  # A process must hold one CUDA runtime, so torch's own copy is preferred to the toolkit's.
  file(GLOB runtime "${root}/lib/libcudart*.so.*" "${root}/../nvidia/*/lib/libcudart.so.*")
  if(runtime)
    set(found "${runtime}")
    list(FILTER runtime INCLUDE REGEX "\\.so\\.${CUDAToolkit_VERSION_MAJOR}(\\.[0-9.]+)?$")
    if(NOT runtime)
      message(FATAL_ERROR
        "The CUDA Toolkit is ${CUDAToolkit_VERSION}, but torch uses another major version "
        "(${found}). Pass -DCUDAToolkit_ROOT= with a toolkit of that version, or install a torch "
        "built for CUDA ${CUDAToolkit_VERSION_MAJOR}.")
    endif()
    list(GET runtime 0 runtime)
    cmake_path(NORMAL_PATH runtime)
  else()
    set(runtime "${CUDA_cudart_LIBRARY}")
  endif()

  find_package(Threads REQUIRED)
  add_library(cudagraph_ext::torch INTERFACE IMPORTED)
  target_include_directories(cudagraph_ext::torch INTERFACE
    "${root}/include" "${root}/include/torch/csrc/api/include" ${CUDAToolkit_INCLUDE_DIRS})
  # libtorch_cuda registers its kernels when it is loaded, and a program may name none of them.
  # An AOTInductor package asks for libtorch, and the program's run path does not serve it.
  cudagraph_ext_link_always(cudagraph_ext::torch
    "${root}/lib/libtorch.so" "${root}/lib/libtorch_cuda.so" "${root}/lib/libtorch_cpu.so"
    "${root}/lib/libc10_cuda.so" "${root}/lib/libc10.so" "${runtime}")
  target_link_libraries(cudagraph_ext::torch INTERFACE Threads::Threads)
endfunction()
