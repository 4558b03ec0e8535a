# Python and torch.

include("${CMAKE_CURRENT_LIST_DIR}/locate_torch.cmake")

if(CUDAGRAPH_EXT_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  # The bindings must match the torch that this interpreter imports, whatever else is installed.
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.util import find_spec; print(find_spec('torch').origin)"
    OUTPUT_VARIABLE torch_init OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT torch_init)
    message(FATAL_ERROR
      "${Python_EXECUTABLE} has no torch. Install a CUDA build of torch 2.11 or later, choose "
      "another interpreter with -DPython_EXECUTABLE=, or pass -DCUDAGRAPH_EXT_PYTHON=OFF to build "
      "against LibTorch alone.")
  endif()
  cmake_path(GET torch_init PARENT_PATH TORCH_ROOT)
else()
  cudagraph_ext_find_torch()
endif()

cudagraph_ext_import_torch("${TORCH_ROOT}")
if(CUDAGRAPH_EXT_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR
    "torch 2.11 or later is needed, but ${TORCH_ROOT} holds ${CUDAGRAPH_EXT_TORCH_VERSION}.")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
             "${TORCH_ROOT}/share/cmake/Torch/TorchConfigVersion.cmake")
message(STATUS "Using torch ${CUDAGRAPH_EXT_TORCH_VERSION} in ${TORCH_ROOT}")
