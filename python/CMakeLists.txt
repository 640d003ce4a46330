# The native part of the wheel, which pyproject.toml builds.

find_program(patchelf patchelf REQUIRED NO_CACHE)
find_package(Protobuf REQUIRED)

# Two shared gRPC libraries in one process crash it, even under RTLD_LOCAL, and Python may load
# grpcio's. So the wheel's library is linked again from the same objects, with a hidden gRPC inside.
# Abseil, Protobuf and RE2 stay shared, since Debian's archives of them are not position-independent.
set(archives "")
foreach(name grpc++ grpc gpr address_sorting upb cares ssl crypto z)
  unset(archive)
  find_library(archive lib${name}.a HINTS ${GRPC_LIBRARY_DIRS} NO_CACHE)
  if(NOT archive)
    message(FATAL_ERROR "The wheel links gRPC statically, and lib${name}.a is missing. On Debian or "
      "Ubuntu, run:\n  apt-get install libgrpc++-dev libc-ares-dev libssl-dev zlib1g-dev\n")
  endif()
  list(APPEND archives ${archive})
endforeach()
set(abseil ${GRPC_LIBRARIES})
list(FILTER abseil INCLUDE REGEX "^absl_")
list(REMOVE_DUPLICATES abseil)

set(exports ${PROJECT_SOURCE_DIR}/client/exports.map)
add_library(expertd_wheel SHARED $<TARGET_OBJECTS:expertd_client>)
target_link_directories(expertd_wheel PRIVATE ${GRPC_LIBRARY_DIRS})
target_link_libraries(expertd_wheel PRIVATE
  expertd_client_core -Wl,--start-group ${archives} -Wl,--end-group protobuf::libprotobuf re2
  ${abseil})
target_link_options(expertd_wheel PRIVATE
  LINKER:--version-script=${exports},--exclude-libs,ALL,--as-needed,--gc-sections
  LINKER:-z,nodelete,--no-undefined)
set_target_properties(expertd_wheel PROPERTIES
  OUTPUT_NAME expertd
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
  LINKER_LANGUAGE CXX
  LINK_DEPENDS ${exports})

target_link_libraries(expertd_binding PRIVATE expertd_wheel)
install(TARGETS expertd_binding DESTINATION expertd COMPONENT wheel)

install(CODE "
  include([[${PROJECT_SOURCE_DIR}/cmake/Bundle.cmake]])
  bundle(DESTINATION \"\${CMAKE_INSTALL_PREFIX}/expertd/_native\"
    PROGRAMS [[$<TARGET_FILE:expertd>]] [[$<TARGET_FILE:expertctl>]]
    LIBRARY [[$<TARGET_FILE:expertd_wheel>]] REPLACES $<TARGET_SONAME_FILE_NAME:expertd_client>
    PATCHELF [[${patchelf}]] STRIP [[${CMAKE_STRIP}]])"
  COMPONENT wheel)
install(FILES deep_ep_unless_installed.py DESTINATION . RENAME deep_ep.py COMPONENT wheel)
foreach(program expertd expertctl)
  install(PROGRAMS launcher.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME ${program} COMPONENT wheel)
endforeach()
