add_library(expertd_test_stub STATIC stub.cc)
target_link_libraries(expertd_test_stub PUBLIC expertd_proto)

add_library(expertd_test_program STATIC program.cc)
target_link_libraries(expertd_test_program PUBLIC expertd_test_support)

add_executable(idle_worker idle_worker.cc)
target_link_libraries(idle_worker PRIVATE expertd_test_stub)

add_executable(daemon_test
  blame_test.cc checkpoint_test.cc clock_test.cc credentials_test.cc engines_test.cc failure_test.cc
  fixture.cc heap_test.cc join_test.cc lifecycle_test.cc log_test.cc memory_limit_test.cc
  peers_test.cc ports_test.cc reload_test.cc reports_test.cc request_test.cc resource_test.cc
  users_test.cc)
target_link_libraries(daemon_test PRIVATE
  expertd_admin expertd_engines expertd_peer expertd_test_program expertd_test_stub
  GTest::gtest_main)
add_dependencies(daemon_test expertd idle_worker)
gtest_discover_tests(daemon_test TEST_PREFIX daemon. DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
  PROPERTIES TIMEOUT 300 LABELS daemon)

# The distribution's grpcio belongs to the distribution's Python, which may not be first on the PATH.
find_program(EXPERTD_GRPCIO_PYTHON python3 HINTS /usr/bin REQUIRED)
# So do the generators, whose code must suit that Python's Protobuf and not ours.
cmake_path(GET EXPERTD_GRPCIO_PYTHON PARENT_PATH folder)
find_program(EXPERTD_GRPCIO_PROTOC protoc HINTS ${folder} NO_CMAKE_PATH REQUIRED)
find_program(GRPC_PYTHON_PLUGIN grpc_python_plugin HINTS ${folder} NO_CMAKE_PATH REQUIRED)
add_test(NAME daemon.grpcio
  COMMAND ${EXPERTD_GRPCIO_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/grpcio_test.py
          $<TARGET_FILE:expertd> ${PROJECT_SOURCE_DIR}/proto ${EXPERTD_GRPCIO_PROTOC}
          ${GRPC_PYTHON_PLUGIN})
set_tests_properties(daemon.grpcio PROPERTIES TIMEOUT 300)
