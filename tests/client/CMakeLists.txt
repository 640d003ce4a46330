add_executable(client_unit_test
  arguments_test.cc errors_test.cc failure_inbox_test.cc fusion_test.cc precedents_test.cc
  regions_test.cc settings_test.cc shared_allocations_test.cc staging_test.cc streams_test.cc
  trust_test.cc)
target_link_libraries(client_unit_test PRIVATE
  expertd_client_core expertd_test_support GTest::gmock GTest::gtest_main)

add_executable(client_test
  allocations.cc interruption_test.cc lane_test.cc library_test.cc package_test.cc)
target_link_libraries(client_test PRIVATE
  expertd::cxx expertd_proto expertd_test_support GTest::gtest_main)
add_dependencies(client_test example_worker expertctl expertd)
set_source_files_properties(package_test.cc PROPERTIES COMPILE_DEFINITIONS
  "BUILD_DIR=\"${PROJECT_BINARY_DIR}\";CMAKE=\"${CMAKE_COMMAND}\";\
GENERATOR=\"${CMAKE_GENERATOR}\";LIBRARY=\"$<TARGET_FILE:expertd_client>\";\
SCRATCH_DIR=\"${CMAKE_CURRENT_BINARY_DIR}/scratch\";SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\"")

# The library's own objects, with a backend of the test's in place of the CPU's.
add_executable(client_confined_test confined_test.cc $<TARGET_OBJECTS:expertd_client>)
target_link_libraries(client_confined_test PRIVATE
  $<TARGET_PROPERTY:expertd_client,LINK_LIBRARIES> expertd_test_support GTest::gtest_main)
target_link_options(client_confined_test PRIVATE LINKER:--wrap=_ZN7expertd3cpu11OpenBackendEv)
add_dependencies(client_confined_test expertctl expertd expertd_client)

if(EXPERTD_CUDA)
  add_executable(cuda_errors_test cuda_errors_test.cc)
  target_link_libraries(cuda_errors_test PRIVATE expertd_engine_device GTest::gtest_main)
  foreach(name DeviceGetP2PAttribute DeviceSynchronize FuncSetAttribute GetDevice GetDeviceCount
          GetDeviceProperties GetDeviceProperties_v2 GetDriverEntryPointByVersion GetLastError)
    target_link_options(cuda_errors_test PRIVATE LINKER:--wrap=cuda${name})
  endforeach()
  gtest_discover_tests(cuda_errors_test DISCOVERY_TIMEOUT 60 PROPERTIES LABELS client)

  add_library(client_profiler MODULE profiler.cc)
  target_link_libraries(client_profiler PRIVATE CUDA::toolkit)
  add_dependencies(client_test client_profiler)
  set_source_files_properties(lane_test.cc PROPERTIES COMPILE_DEFINITIONS
    "PROFILER=\"$<TARGET_FILE:client_profiler>\"")
endif()

# Only package_test.cc links this file, against the installation. Here it gets a compile command for
# clang-tidy.
add_library(client_c_program OBJECT consumer/ping.c)
target_link_libraries(client_c_program PRIVATE expertd::client)

foreach(test client_confined_test client_unit_test client_test)
  gtest_discover_tests(${test} DISCOVERY_TIMEOUT 60 PROPERTIES LABELS client)
endforeach()
