# The CMake package: what `cmake --install` writes, and the same inside the Python package.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

function(write_package_config folder library_dir)
  configure_file(cmake/cudagraph_ext-config.cmake.in "${folder}/cudagraph_ext-config.cmake" @ONLY)
  configure_file(cmake/locate_torch.cmake "${folder}/locate_torch.cmake" COPYONLY)
  write_basic_package_version_file("${folder}/cudagraph_ext-config-version.cmake"
                                   COMPATIBILITY AnyNewerVersion)
endfunction()

write_package_config("${PROJECT_BINARY_DIR}/installed_config" "${CMAKE_INSTALL_LIBDIR}")
install(TARGETS cudagraph_ext LIBRARY)
install(DIRECTORY "${PROJECT_BINARY_DIR}/installed_config/" DESTINATION share/cmake/cudagraph_ext)
install(DIRECTORY csrc/ DESTINATION include/cudagraph_ext
        FILES_MATCHING PATTERN "*.h" PATTERN python EXCLUDE)

if(CUDAGRAPH_EXT_PYTHON)
  write_package_config("${CUDAGRAPH_EXT_PACKAGE_DIR}/share/cmake/cudagraph_ext" .)

  file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/csrc" csrc/*.h)
  list(FILTER headers EXCLUDE REGEX "^frontends/python/")
  set(copies)
  foreach(header IN LISTS headers)
    set(copy "${CUDAGRAPH_EXT_PACKAGE_DIR}/include/cudagraph_ext/${header}")
    add_custom_command(OUTPUT "${copy}" DEPENDS "csrc/${header}" COMMENT "Copying ${header}"
      COMMAND "${CMAKE_COMMAND}" -E copy "${PROJECT_SOURCE_DIR}/csrc/${header}" "${copy}" VERBATIM)
    list(APPEND copies "${copy}")
  endforeach()

  # The import checks this file. It follows the link, so that it never describes an older binary.
  file(STRINGS "${TORCH_ROOT}/version.py" line REGEX "^__version__")
  string(REGEX REPLACE ".*['\"](.+)['\"].*" "\\1" full_torch_version "${line}")
  file(CONFIGURE OUTPUT torch_version.txt CONTENT "${full_torch_version}\n")
  set(stamp "${CUDAGRAPH_EXT_PACKAGE_DIR}/share/torch_version.txt")
  add_custom_command(OUTPUT "${stamp}" DEPENDS _C "${PROJECT_BINARY_DIR}/torch_version.txt"
    COMMAND "${CMAKE_COMMAND}" -E copy "${PROJECT_BINARY_DIR}/torch_version.txt" "${stamp}"
    COMMENT "Recording torch ${full_torch_version}" VERBATIM)

  add_custom_target(python_package ALL DEPENDS "${stamp}" ${copies})
endif()
