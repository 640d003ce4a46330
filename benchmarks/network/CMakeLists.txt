add_executable(network_bench main.cc pair.cc rig.cc instant_kernels.cu)
target_link_libraries(network_bench PRIVATE expertd_kernels expertd_reference)
target_compile_options(network_bench PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;-lineinfo>")
set_target_properties(network_bench PROPERTIES CUDA_RUNTIME_LIBRARY None)

# Without a GPU it times nothing, but still checks the results over the stand-in for a network.
add_test(NAME network_bench COMMAND network_bench)
set_tests_properties(network_bench PROPERTIES LABELS "benchmark;cuda" RESOURCE_LOCK cuda)
