# The native part of the wheel, which pyproject.toml builds. It uses this machine's shared libraries
# until scripts/wheel has auditwheel copy them in.

option(EXPERTD_NOTICES "Put the licences of others' code into the wheel; it takes dpkg" OFF)

# Two shared gRPC libraries in one process crash it, even under RTLD_LOCAL, and Python may load
# grpcio's. So the wheel's library is linked again from the same objects, with a hidden gRPC inside.
include(${PROJECT_SOURCE_DIR}/cmake/StaticGrpc.cmake)
set(exports ${PROJECT_SOURCE_DIR}/client/exports.map)
add_library(expertd_wheel SHARED $<TARGET_OBJECTS:expertd_client>)
target_link_libraries(expertd_wheel PRIVATE expertd_client_core expertd_static_grpc)
target_link_options(expertd_wheel PRIVATE LINKER:--version-script=${exports},-z,nodelete)
set_target_properties(expertd_wheel PROPERTIES
  OUTPUT_NAME expertd
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
  LINKER_LANGUAGE CXX
  LINK_DEPENDS ${exports})
target_link_libraries(expertd_binding PRIVATE expertd_wheel)

# expertctl is linked to the ordinary library and runs on the wheel's, so the two share a soname.
set_property(TARGET expertd_client PROPERTY SOVERSION)
set_property(TARGET expertd_client PROPERTY VERSION)
set_target_properties(expertctl PROPERTIES INSTALL_RPATH $ORIGIN/../lib)

install(TARGETS expertd_binding DESTINATION expertd COMPONENT wheel)
install(TARGETS expertd expertctl DESTINATION expertd/_native/bin COMPONENT wheel)
install(TARGETS expertd_wheel DESTINATION expertd/_native/lib COMPONENT wheel)
install(FILES deep_ep_unless_installed.py DESTINATION . RENAME deep_ep.py COMPONENT wheel)
foreach(program expertd expertctl)
  install(PROGRAMS launcher.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME ${program} COMPONENT wheel)
endforeach()

if(EXPERTD_NOTICES)
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
    [[${Python_EXECUTABLE}]] [[${PROJECT_SOURCE_DIR}/scripts/notices.py]]
    [[--ninja=${CMAKE_MAKE_PROGRAM}]] [[--build=${PROJECT_BINARY_DIR}]]
    [[--nvcc=$<$<BOOL:${EXPERTD_CUDA}>:${CMAKE_CUDA_COMPILER}>]]
    [[--output=${SKBUILD_METADATA_DIR}/licenses]]
    [[$<TARGET_FILE:expertd>]] [[$<TARGET_FILE:expertctl>]] [[$<TARGET_FILE:expertd_wheel>]]
    [[$<TARGET_FILE:expertd_binding>]])" COMPONENT wheel)
endif()
