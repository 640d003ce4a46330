add_library(transport_rig STATIC network.cc rig.cc unruly_nic.cc)
target_link_libraries(transport_rig PUBLIC expertd_transport)

add_executable(transport_bench bench.cc)
target_link_libraries(transport_bench PRIVATE transport_rig)

add_executable(transport_test choice_test.cc contract_test.cc proxy_test.cc)
target_link_libraries(transport_test PRIVATE transport_rig GTest::gmock_main)
target_compile_options(transport_test PRIVATE -Og)

set(soft_roce ${PROJECT_SOURCE_DIR}/scripts/soft-roce)
add_test(NAME transport.tcp COMMAND transport_test --gtest_filter=-*rdma*)
# The way rdma_fabric is left to be run by hand. On Soft-RoCE it needs FI_UNIVERSE_SIZE=16.
add_test(NAME transport.soft_roce
  COMMAND ${soft_roce} $<TARGET_FILE:transport_test> --gtest_filter=*rdma*-*rdma_fabric)
set_tests_properties(transport.tcp transport.soft_roce PROPERTIES
  LABELS transport SKIP_RETURN_CODE 77)
# COST has CTest start it first.
set_tests_properties(transport.tcp PROPERTIES COST 60)
# The machine must have what those tests look for.
set_tests_properties(transport.soft_roce PROPERTIES FAIL_REGULAR_EXPRESSION "skipped: not under")

# The operations suite on two daemons, with a network between them.
set(suite Operations.*/cpu_inline_doorbell:Faults.*/cpu_inline_doorbell)
add_test(NAME operations.namespaces
  COMMAND ${PROJECT_SOURCE_DIR}/scripts/in-namespaces 2 $<TARGET_FILE:operations_test>
    --gtest_filter=${suite})
set_tests_properties(operations.namespaces PROPERTIES
  ENVIRONMENT "EXPERTD_TEST_DAEMON_FLAGS=--transport fabric")

# An emulated machine takes one core, so two share the suite. These tests are half of its time.
set(heavy ExpandedLayout Formats Rounds Shapes)
list(TRANSFORM heavy REPLACE "(.+)" "Operations.\\1/cpu_inline_doorbell")
list(JOIN heavy ":" heavy)
add_test(NAME operations.soft_roce_1
  COMMAND ${soft_roce} $<TARGET_FILE:operations_test> --gtest_filter=${heavy})
add_test(NAME operations.soft_roce_2
  COMMAND ${soft_roce} $<TARGET_FILE:operations_test> --gtest_filter=${suite}-${heavy})
# COST has CTest start them first. The script ends a machine sooner than TIMEOUT, and says why.
set_tests_properties(operations.soft_roce_1 operations.soft_roce_2 PROPERTIES
  COST 300 TIMEOUT 960 ENVIRONMENT
  "EXPERTD_TEST_NODES=2;EXPERTD_TEST_DAEMON_HOST=192.0.2.{};EXPERTD_TEST_DAEMON_FLAGS=--transport verbs")
set_tests_properties(operations.namespaces operations.soft_roce_1 operations.soft_roce_2 PROPERTIES
  LABELS "operations;cluster" SKIP_RETURN_CODE 77)
