add_executable(protocol_test
  direct_test.cc doorbell_test.cc expanded_test.cc fp8_test.cc going_on_test.cc grid_test.cc knock_test.cc
  local_group.cc low_latency_test.cc mask_test.cc network.cc relay_test.cc scaling_test.cc traffic_test.cc trip.cc trust_test.cc weights_test.cc
  signals_test.cc)
target_link_libraries(protocol_test PRIVATE expertd_kernels expertd_reference GTest::gmock_main)
gtest_discover_tests(protocol_test PROPERTIES LABELS protocol)
set_source_files_properties(scaling_test.cc PROPERTIES
  COMPILE_DEFINITIONS EXPERTD_DOCS="${PROJECT_SOURCE_DIR}/docs")
