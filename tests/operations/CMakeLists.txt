add_library(expertd_test_operations STATIC
  arena.cc block.cc call.cc combine.cc dispatch.cc graph.cc groups.cc random.cc rank.cc
  sparse_rows.cc)
target_link_libraries(expertd_test_operations PUBLIC
  expertd_client expertd_kernels expertd_reference expertd_test_support GTest::gtest)
add_dependencies(expertd_test_operations expertd)

add_executable(operations_test suite.cc
  counters_test.cc expanded_test.cc failures_test.cc faults_test.cc formats_test.cc large_test.cc
  nodes_test.cc ordering_test.cc overlaps_test.cc pipe_test.cc random_test.cc refusals_test.cc
  replay_test.cc rounds_test.cc routing_test.cc shapes_test.cc tally_test.cc weights_test.cc
  signals_test.cc)
target_link_libraries(operations_test PRIVATE expertd_test_operations GTest::gtest_main)

foreach(backend cpu cuda)
  foreach(way inline_doorbell inline_grpc daemon_doorbell daemon_grpc
      daemon_doorbell_staged daemon_grpc_staged)
    set(instance ${backend}_${way})
    add_test(NAME operations.${instance} COMMAND operations_test --gtest_filter=*${instance})
    set_tests_properties(operations.${instance} PROPERTIES
      LABELS "operations;${backend}"
      RESOURCE_LOCK ${backend}
      SKIP_REGULAR_EXPRESSION "skipped: no GPU")
  endforeach()
  # Most cases are small enough for the low-latency protocol, so they run once more without it.
  add_test(NAME operations.${backend}_high_throughput COMMAND operations_test
    --gtest_filter=Operations.*/${backend}_inline_doorbell:Faults.*/${backend}_inline_doorbell)
  set_tests_properties(operations.${backend}_high_throughput PROPERTIES
    ENVIRONMENT EXPERTD_TEST_HIGH_THROUGHPUT=1
    LABELS "operations;${backend}"
    RESOURCE_LOCK ${backend}
    SKIP_REGULAR_EXPRESSION "skipped: no GPU")
endforeach()

# usage: add_cluster_test(NAME NODES TESTS...), where TESTS are GoogleTest patterns.
function(add_cluster_test name nodes)
  list(JOIN ARGN ":" filter)
  add_test(NAME operations.${name} COMMAND operations_test --gtest_filter=${filter})
  set_tests_properties(operations.${name} PROPERTIES
    ENVIRONMENT "EXPERTD_TEST_NODES=${nodes};EXPERTD_TEST_DAEMON_FLAGS=--transport fabric"
    LABELS "operations;cluster"
    RESOURCE_LOCK cpu)
endfunction()

# Each number of daemons takes another way in and another placement.
add_cluster_test(fabric_2 2 Operations.*/cpu_inline_doorbell Faults.*/cpu_inline_doorbell
  Long.*/cpu_inline_doorbell ManyRanks.*/cpu_inline_doorbell)
add_cluster_test(fabric_3 3 Operations.*/cpu_daemon_doorbell_staged Faults.*/cpu_daemon_doorbell)
add_cluster_test(fabric_5 5 Operations.*/cpu_inline_grpc Faults.*/cpu_inline_doorbell)
# Most cases are small enough to go direct, so with five daemons all take the relays.
set_property(TEST operations.fabric_5 APPEND PROPERTY ENVIRONMENT EXPERTD_TEST_HIGH_THROUGHPUT=1)
add_cluster_test(fabric_64_ranks 8 SixtyFourRanks.*)
