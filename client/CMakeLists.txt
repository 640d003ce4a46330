# The library has its own copy of the messages, for Protobuf's lite runtime. The full runtime keeps
# one registry for the process, and aborts a program that also links these .proto files itself.
set(proto ${PROJECT_SOURCE_DIR}/proto)
set(lite ${CMAKE_CURRENT_BINARY_DIR}/lite)
set(stem ${lite}/expertd/v1)
set(lite_sources ${stem}/command.pb.cc ${stem}/common.pb.cc ${stem}/worker.pb.cc
  ${stem}/worker.grpc.pb.cc)
list(TRANSFORM lite_sources REPLACE "\\.cc$" ".h" OUTPUT_VARIABLE lite_headers)
file(MAKE_DIRECTORY ${lite})
add_custom_command(OUTPUT ${lite_sources} ${lite_headers}
  COMMAND protobuf::protoc --experimental_allow_proto3_optional -I ${proto} --cpp_out=lite:${lite}
          --grpc_out=${lite} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} ${EXPERTD_PUBLIC_PROTOS}
  DEPENDS ${EXPERTD_PUBLIC_PROTOS}
  VERBATIM)
set_source_files_properties(${lite_sources} PROPERTIES COMPILE_OPTIONS -w)

# All that needs no connection to a daemon, which the tests link directly.
add_library(expertd_client_core STATIC
  arguments.cc await_daemon.cc commands.cc copies.cc errors.cc failure_inbox.cc fusion.cc
  landing.cc precedents.cc regions.cc settings.cc shared_allocations.cc sizes.cc staging.cc
  stream_order.cc streams.cc signals.cc tally.cc ${proto}/trust.cc ${proto}/unix_socket.cc)
target_include_directories(expertd_client_core PUBLIC include)
target_link_libraries(expertd_client_core PUBLIC expertd_kernels absl::cord)

add_library(expertd_client SHARED
  api.cc daemon_caller.cc engine_route.cc group_table.cc lane.cc member.cc memory.cc session.cc
  watcher.cc ${proto}/channel.cc ${proto}/convert.cc ${proto}/fd_socket.cc ${lite_sources})
add_library(expertd::client ALIAS expertd_client)
target_include_directories(expertd_client SYSTEM PRIVATE ${lite})
target_include_directories(expertd_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(expertd_client PRIVATE
  expertd_client_core protobuf::libprotobuf gRPC::grpc++)
# nodelete: gRPC's threads may still run the library's code after a dlclose().
target_link_options(expertd_client PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete
  LINKER:--no-undefined)
set_target_properties(expertd_client PROPERTIES
  OUTPUT_NAME expertd
  EXPORT_NAME client
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

add_library(expertd_cxx INTERFACE)
add_library(expertd::cxx ALIAS expertd_cxx)
target_link_libraries(expertd_cxx INTERFACE expertd_client absl::status absl::statusor)
target_compile_features(expertd_cxx INTERFACE cxx_std_17)
set_target_properties(expertd_cxx PROPERTIES EXPORT_NAME cxx)
