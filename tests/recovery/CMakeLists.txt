add_executable(recovery_worker layer.cc worker.cc)
target_link_libraries(recovery_worker PRIVATE expertd::cxx expertd_kernels expertd_reference)
if(EXPERTD_CUDA)
  target_link_libraries(recovery_worker PRIVATE CUDA::cudart_static)
endif()

add_library(expertd_test_stage STATIC stage.cc wires.cc)
target_include_directories(expertd_test_stage PUBLIC ${PROJECT_SOURCE_DIR}/client/include)
target_link_libraries(expertd_test_stage PUBLIC expertd_test_program expertd_test_stub)
add_dependencies(expertd_test_stage expertd recovery_worker)

add_executable(recovery_times times.cc)
target_link_libraries(recovery_times PRIVATE expertd_test_stage)
foreach(target recovery_worker expertd_test_stage recovery_times)
  target_compile_options(${target} PRIVATE -O0)
endforeach()

add_executable(recovery_test
  bystanders_test.cc chaos_test.cc daemons_test.cc events_test.cc gpu_test.cc recovery_test.cc)
target_link_libraries(recovery_test PRIVATE
  expertd_admin expertd_kernels expertd_test_stage GTest::gtest_main)
add_dependencies(recovery_test expertctl)
gtest_discover_tests(recovery_test TEST_PREFIX recovery. DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
  PROPERTIES TIMEOUT 600 LABELS recovery RESOURCE_LOCK cpu)
