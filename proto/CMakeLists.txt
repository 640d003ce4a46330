set(EXPERTD_GENERATED_DIR ${PROJECT_BINARY_DIR}/generated CACHE INTERNAL "")
file(MAKE_DIRECTORY ${EXPERTD_GENERATED_DIR})
file(GLOB public_protos ${CMAKE_CURRENT_SOURCE_DIR}/expertd/v1/*.proto)
set(EXPERTD_PUBLIC_PROTOS ${public_protos} CACHE INTERNAL "")

# Adds to `target` the messages of the named files, or with SERVICES their services. Names are
# relative to ROOT and have no extension. The files may import the public ones.
function(expertd_generate_protos target)
  cmake_parse_arguments(PARSE_ARGV 1 arg SERVICES ROOT NAMES)
  if(arg_SERVICES)
    set(suffix grpc.pb)
    set(flags --grpc_out=${EXPERTD_GENERATED_DIR} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN})
  else()
    set(suffix pb)
    set(flags --cpp_out=${EXPERTD_GENERATED_DIR})
  endif()
  foreach(name IN LISTS arg_NAMES)
    set(stem ${EXPERTD_GENERATED_DIR}/${name}.${suffix})
    add_custom_command(OUTPUT ${stem}.h ${stem}.cc
      COMMAND protobuf::protoc --experimental_allow_proto3_optional ${flags}
              -I ${PROJECT_SOURCE_DIR}/proto -I ${arg_ROOT} ${arg_ROOT}/${name}.proto
      DEPENDS ${arg_ROOT}/${name}.proto ${EXPERTD_PUBLIC_PROTOS}
      VERBATIM)
    target_sources(${target} PRIVATE ${stem}.h ${stem}.cc)
    set_source_files_properties(${stem}.cc PROPERTIES COMPILE_OPTIONS -w)
  endforeach()
endfunction()

# Messages and the sockets beside gRPC, without gRPC's headers, which are slow to compile.
add_library(expertd_messages STATIC convert.cc fd_socket.cc trust.cc unix_socket.cc)
expertd_generate_protos(expertd_messages ROOT ${CMAKE_CURRENT_SOURCE_DIR}
  NAMES expertd/v1/admin expertd/v1/command expertd/v1/common expertd/v1/peer expertd/v1/worker)
target_include_directories(expertd_messages SYSTEM PUBLIC ${EXPERTD_GENERATED_DIR})
target_link_libraries(expertd_messages PUBLIC expertd_base protobuf::libprotobuf)

add_library(expertd_proto STATIC channel.cc)
expertd_generate_protos(expertd_proto SERVICES ROOT ${CMAKE_CURRENT_SOURCE_DIR}
  NAMES expertd/v1/admin expertd/v1/worker)
target_link_libraries(expertd_proto PUBLIC expertd_messages gRPC::grpc++)
