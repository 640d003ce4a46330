add_executable(cli_units_test units_test.cc)
target_link_libraries(cli_units_test PRIVATE expertd_cli_core GTest::gmock_main)
gtest_discover_tests(cli_units_test TEST_PREFIX cli. DISCOVERY_MODE PRE_TEST)

add_library(flip_bit MODULE flip_bit.cc)
target_link_libraries(flip_bit PRIVATE expertd_client ${CMAKE_DL_LIBS})

add_executable(cli_test
  bench_test.cc expertctl.cc nodes_test.cc records_test.cc settings_test.cc status_test.cc
  steering_test.cc)
target_compile_definitions(cli_test PRIVATE FLIP_BIT_LIBRARY="$<TARGET_FILE:flip_bit>")
target_link_libraries(cli_test PRIVATE
  expertd_cxx expertd_test_support protobuf::libprotobuf GTest::gmock_main)
add_dependencies(cli_test expertctl flip_bit)
gtest_discover_tests(cli_test TEST_PREFIX cli. DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
