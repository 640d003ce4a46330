target_sources(expertd_transport PRIVATE
  cpu_poster.cc devx.cc error_watch.cc library.cc mlx5.cc network.cc queue_memory.cc)

if(EXPERTD_CUDA)
  add_library(expertd_mlx5_kernels STATIC
    ${PROJECT_SOURCE_DIR}/kernels/cuda/low_latency_mlx5_kernel.cu
    ${PROJECT_SOURCE_DIR}/kernels/cuda/mlx5_flush_kernel.cu
    ${PROJECT_SOURCE_DIR}/kernels/cuda/mlx5_greeting_kernel.cu
    ${PROJECT_SOURCE_DIR}/kernels/cuda/mlx5_kernel.cu)
  target_link_libraries(expertd_mlx5_kernels PRIVATE expertd_kernels)
  target_compile_options(expertd_mlx5_kernels PRIVATE --fmad=false -lineinfo)
  set_target_properties(expertd_mlx5_kernels PROPERTIES CUDA_RUNTIME_LIBRARY None)
  target_sources(expertd_transport PRIVATE gpu_poster.cc)
  target_link_libraries(expertd_transport PRIVATE expertd_mlx5_kernels)
endif()
