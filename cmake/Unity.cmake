# Two thirds of the time to compile these targets' files goes into the headers of gRPC, Protobuf and
# Abseil. So their files are compiled in batches. If two define the same private name, rename one.
# Not among them are libraries of which a test links or replaces single files.

set(batched expertctl expertd_cli_core)
# Sanitizers.cmake joins the files that it instruments.
if(NOT EXPERTD_SANITIZE)
  list(APPEND batched expertd expertd_client expertd_client_core expertd_daemon_parts
    expertd_engines expertd_messages expertd_nics expertd_peer expertd_transport)
  if(EXPERTD_TESTS)
    list(APPEND batched cli_test client_test client_unit_test daemon_test expertd_simulation
      protocol_test transport_test)
  endif()
endif()

foreach(target IN LISTS batched)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 16)
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cc$")
  list(FILTER sources EXCLUDE REGEX "\\.pb\\.cc$")
  foreach(source IN LISTS sources)
    # What depends on CUDA stays apart, so that builds with and without it share the batches through
    # a compiler cache.
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder})
    file(STRINGS ${source} switches REGEX "^#if.* EXPERTD_|^#include .*(cuda|client/profile)")
    if(switches)
      set_property(SOURCE ${source} TARGET_DIRECTORY ${target} PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
    endif()
  endforeach()
endforeach()
