include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/expertd)
set(proto_dir ${CMAKE_INSTALL_DATADIR}/expertd/proto)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(expertctl PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")

# Two exports, so that a C project needs no Abseil.
foreach(part client cxx)
  install(TARGETS expertd_${part} EXPORT expertd-${part}-targets)
  install(EXPORT expertd-${part}-targets NAMESPACE expertd:: DESTINATION ${package_dir})
endforeach()
install(DIRECTORY client/include/ TYPE INCLUDE)
install(FILES ${EXPERTD_PUBLIC_PROTOS} DESTINATION ${proto_dir}/expertd/v1)

# Not at the top of the build folder, where find_package() would take them for an installation.
set(config ${PROJECT_BINARY_DIR}/package/expertd-config)
configure_package_config_file(cmake/expertd-config.cmake.in ${config}.cmake
  INSTALL_DESTINATION ${package_dir} PATH_VARS proto_dir)
write_basic_package_version_file(${config}-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${config}.cmake ${config}-version.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH pc_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(cmake/expertd.pc.in package/expertd.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/package/expertd.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

install(FILES deploy/systemd/expertd.service DESTINATION lib/systemd/system)
install(FILES deploy/helm/expertd/files/alerts.yaml deploy/helm/expertd/files/dashboard.json
  DESTINATION ${CMAKE_INSTALL_DATADIR}/expertd)

set(shells bash fish zsh)
set(completions bash-completion/completions/expertctl fish/vendor_completions.d/expertctl.fish
  zsh/vendor-completions/_expertctl)
foreach(shell file IN ZIP_LISTS shells completions)
  set(script ${PROJECT_BINARY_DIR}/package/completion.${shell})
  # An earlier installation may have left the file to root.
  install(CODE "file(REMOVE [[${script}]])
    execute_process(COMMAND [[$<TARGET_FILE:expertctl>]] completion ${shell}
      OUTPUT_FILE [[${script}]] COMMAND_ERROR_IS_FATAL ANY)")
  cmake_path(GET file PARENT_PATH folder)
  cmake_path(GET file FILENAME name)
  install(FILES ${script} DESTINATION ${CMAKE_INSTALL_DATADIR}/${folder} RENAME ${name})
endforeach()
