add_library(expertd_mlx5_model STATIC
  model/bus.cc model/cable.cc model/nic.cc model/queue_pair.cc model/rings.cc)
target_include_directories(expertd_mlx5_model PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(expertd_mlx5_model PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_library(expertd_mlx5_loopback STATIC loopback.cc)
target_link_libraries(expertd_mlx5_loopback PUBLIC expertd_kernels expertd_mlx5_model)

add_executable(mlx5_queue_test queue_test.cc)
target_link_libraries(mlx5_queue_test PRIVATE expertd_mlx5_loopback GTest::gtest_main)
gtest_discover_tests(mlx5_queue_test PROPERTIES LABELS mlx5_queue)

# The model as the daemon loads it: in a folder of its own, under the names of rdma-core's libraries.
set(model_folder ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/mlx5_model)
add_library(expertd_mlx5_stand_in MODULE
  model/datagrams.cc model/devx.cc model/unsupported.cc model/verbs.cc)
target_link_libraries(expertd_mlx5_stand_in PRIVATE expertd_mlx5_model)
set_target_properties(expertd_mlx5_stand_in PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${model_folder} OUTPUT_NAME ibverbs SUFFIX .so.1)
add_custom_command(TARGET expertd_mlx5_stand_in POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libibverbs.so.1 ${model_folder}/libmlx5.so.1)

add_executable(mlx5_network_test network_test.cc)
target_link_libraries(mlx5_network_test PRIVATE expertd_transport GTest::gmock_main)
set_target_properties(mlx5_network_test PROPERTIES BUILD_RPATH ${model_folder})
add_dependencies(mlx5_network_test expertd_mlx5_stand_in)
gtest_discover_tests(mlx5_network_test PROPERTIES LABELS mlx5)

function(add_spin_test name)
  add_test(NAME mlx5.spin.${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_queue ${ARGN})
  set_tests_properties(mlx5.spin.${name} PROPERTIES LABELS mlx5)
endfunction()
add_spin_test(more_threads_than_slots 3 1 2)
add_spin_test(counter_wraps 2 3 2)
add_spin_test(rare_completions 2 3 4)
add_spin_test(finds_an_overrun 2 4 4 OVERRUN "violated (ticket<(reported+4))")
add_spin_test(finds_a_full_queue_stuck 2 4 4 NO_HALF_COMPLETION "violated ((finished==")
add_spin_test(finds_a_lost_request 2 4 4 RINGER_LEAVES_EARLY "violated ((finished==")
add_spin_test(finds_a_livelock 2 4 4 RINGER_NEVER_LEAVES "non-progress cycle (at depth")

if(EXPERTD_CUDA)
  add_executable(mlx5_post_bench post_bench.cu)
  target_link_libraries(mlx5_post_bench PRIVATE expertd_mlx5_loopback)
  set_target_properties(mlx5_post_bench PROPERTIES CUDA_RUNTIME_LIBRARY None)
  add_test(NAME mlx5.cuda_posts COMMAND mlx5_post_bench)
  set_tests_properties(mlx5.cuda_posts PROPERTIES
    LABELS "mlx5;cuda" RESOURCE_LOCK cuda SKIP_REGULAR_EXPRESSION "skipped: no GPU")
endif()

add_dependencies(operations_test expertd_mlx5_stand_in)
set(environment EXPERTD_TEST_NODES=2 "EXPERTD_TEST_DAEMON_FLAGS=--transport mlx5 --mlx5-depth 64"
  EXPERTD_MLX5_MODEL_SEED=1)
foreach(backend cpu cuda)
  add_test(NAME mlx5.operations.${backend} COMMAND operations_test
    --gtest_filter=Operations.*/${backend}_daemon_doorbell:Faults.*/${backend}_daemon_doorbell)
  set_tests_properties(mlx5.operations.${backend} PROPERTIES
    ENVIRONMENT "${environment}"
    ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${model_folder}
    LABELS "mlx5;${backend}"
    RESOURCE_LOCK ${backend}
    SKIP_REGULAR_EXPRESSION "skipped: no GPU")
endforeach()
