# Runs at install time. Fills DESTINATION/bin with PROGRAMS, and DESTINATION/lib with LIBRARY and all
# the shared libraries that they need, but for the C and C++ runtimes. The programs get LIBRARY in
# place of the soname REPLACES.
#
# The loader takes any library already loaded under a soname for the one that is asked for. So each
# bundled library gets a name that no other package has: libre2.so.9 becomes libexpertd-re2.so.9.
function(bundle)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "DESTINATION;LIBRARY;REPLACES;PATCHELF;STRIP" PROGRAMS)
  file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${arg_PROGRAMS} LIBRARIES ${arg_LIBRARY}
    RESOLVED_DEPENDENCIES_VAR dependencies
    PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|dl|gcc_s|m|pthread|rt|stdc\\+\\+)\\.so" "^libexpertd\\.")

  set(bin ${arg_DESTINATION}/bin)
  set(lib ${arg_DESTINATION}/lib)
  file(COPY ${arg_PROGRAMS} DESTINATION ${bin})
  file(COPY ${arg_LIBRARY} DESTINATION ${lib})
  file(GLOB ours ${bin}/* ${lib}/*)
  # Before patchelf, whose output some versions of strip corrupt.
  execute_process(COMMAND ${arg_STRIP} ${ours} COMMAND_ERROR_IS_FATAL ANY)

  cmake_path(GET arg_LIBRARY FILENAME library)
  set(renames --replace-needed ${arg_REPLACES} ${library})
  foreach(dependency IN LISTS dependencies)
    cmake_path(GET dependency FILENAME soname)
    string(REGEX REPLACE "^lib(.*)" "libexpertd-\\1" private ${soname})
    file(COPY_FILE ${dependency} ${lib}/${private})
    execute_process(COMMAND ${arg_PATCHELF} --set-soname ${private} ${lib}/${private}
      COMMAND_ERROR_IS_FATAL ANY)
    list(APPEND renames --replace-needed ${soname} ${private})
  endforeach()

  file(GLOB all ${bin}/* ${lib}/*)
  execute_process(COMMAND ${arg_PATCHELF} ${renames} ${all} COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND ${arg_PATCHELF} --set-rpath "$ORIGIN/../lib" ${all}
    COMMAND_ERROR_IS_FATAL ANY)
endfunction()
