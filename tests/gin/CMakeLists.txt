add_executable(gin_test greeting_test.cc port_test.cc)
target_link_libraries(gin_test PRIVATE expertd_nics GTest::gmock_main)
gtest_discover_tests(gin_test PROPERTIES LABELS gin)

if(NOT TARGET expertd_gin_network)
  return()
endif()

add_library(fake_nccl MODULE fake_nccl.cc)
add_library(nccl-net-loopback MODULE loopback/nic.cc loopback/plugin.cc)
foreach(module fake_nccl nccl-net-loopback)
  target_include_directories(${module} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${module} PRIVATE expertd_nccl_headers)
endforeach()
target_link_libraries(nccl-net-loopback PRIVATE CUDA::cudart_static)

add_executable(gin_nccl_test gpu_test.cc host_test.cc rig.cc step_kernel.cu)
target_link_libraries(gin_nccl_test PRIVATE
  expertd_gin_network expertd_test_support GTest::gtest_main)
set_target_properties(gin_nccl_test PROPERTIES CUDA_ARCHITECTURES 90 CUDA_RUNTIME_LIBRARY None)
add_dependencies(gin_nccl_test fake_nccl nccl-net-loopback)
add_test(NAME gin.host COMMAND gin_nccl_test --gtest_filter=GinHost.*)
set_tests_properties(gin.host PROPERTIES LABELS gin)
add_test(NAME gin.cuda COMMAND gin_nccl_test --gtest_filter=GinGpu.*)
set_tests_properties(gin.cuda PROPERTIES
  LABELS "gin;cuda" RESOURCE_LOCK cuda SKIP_REGULAR_EXPRESSION "skipped: no GPU")

add_test(NAME recovery.gin COMMAND recovery_test --gtest_filter=Gpu.Gin*)
add_test(NAME operations.gin_2
  COMMAND operations_test --gtest_filter=Operations.*/cuda_daemon_doorbell)
set(environment EXPERTD_TEST_NODES=2 "EXPERTD_TEST_DAEMON_FLAGS=--transport gin"
  NCCL_NET_PLUGIN=$<TARGET_FILE:nccl-net-loopback> EXPERTD_LOOPBACK_DELAYS=0,3,0,1)
set_tests_properties(operations.gin_2 recovery.gin PROPERTIES ENVIRONMENT "${environment}"
  LABELS "gin;cuda" RESOURCE_LOCK cuda SKIP_REGULAR_EXPRESSION "skipped: no GPU")
