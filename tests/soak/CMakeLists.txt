add_executable(soak_test
  case.cc census.cc checker.cc footprint.cc pool.cc settings.cc checks_test.cc soak_test.cc)
target_link_libraries(soak_test PRIVATE
  expertd_test_operations expertd_test_program GTest::gtest_main)
if(EXPERTD_CUDA)
  target_sources(soak_test PRIVATE compare_kernel.cu delay_kernel.cu)
  set_target_properties(soak_test PROPERTIES CUDA_RUNTIME_LIBRARY None)
endif()

# usage: add_soak_test(NAME BACKEND SUITE VARIABLE=VALUE...)
# With few replays of each case, these are short on a GPU without MPS too.
function(add_soak_test name backend suite)
  add_test(NAME soak.${backend}_${name} COMMAND soak_test --gtest_filter=${suite}.${backend})
  set_tests_properties(soak.${backend}_${name} PROPERTIES
    ENVIRONMENT "EXPERTD_SOAK_REPLAYS=8;${ARGN}"
    LABELS "soak;${backend}"
    RESOURCE_LOCK ${backend}
    SKIP_REGULAR_EXPRESSION "skipped: no GPU")
endfunction()

foreach(backend cpu cuda)
  add_soak_test(checks ${backend} Checks)
  add_soak_test(inline ${backend} Soak)
  add_soak_test(staged ${backend} Soak EXPERTD_SOAK_SEED=2 EXPERTD_SOAK_PLACEMENT=staged)
  add_soak_test(mask ${backend} Soak EXPERTD_SOAK_SEED=3 EXPERTD_SOAK_POLICY=mask)
endforeach()
add_soak_test(fabric_2 cpu Soak EXPERTD_SOAK_SEED=4 EXPERTD_SOAK_RANKS=3 EXPERTD_SOAK_OPERATIONS=5000
  EXPERTD_TEST_NODES=2 "EXPERTD_TEST_DAEMON_FLAGS=--transport fabric")
