add_library(expertd_kernels STATIC
  cpu/abandon_watch.cc cpu/backend.cc cpu/relay.cc cpu/rows.cc cpu/server.cc cpu/stage.cc
  cpu/tally.cc cpu/team.cc
  host/backend.cc host/commands.cc host/failures.cc host/overlaps.cc host/window_map.cc
  open_backend.cc)
target_link_libraries(expertd_kernels PUBLIC expertd_base)
set_source_files_properties(cpu/rows.cc PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

if(EXPERTD_CUDA)
  target_sources(expertd_kernels PRIVATE
    cuda/allocations.cc cuda/backend.cc cuda/capture.cc cuda/device.cc cuda/memory.cc
    cuda/server.cc
    cuda/inline_kernel.cu cuda/low_latency_kernels.cu cuda/persistent_kernel.cu cuda/doorbell_kernel.cu
    cuda/relay_inline_kernel.cu cuda/relay_persistent_kernel.cu
    cuda/low_latency_persistent_kernel.cu cuda/stage_kernel.cu cuda/tally_kernel.cu
    cuda/low_latency_ring_kernels.cu cuda/low_latency_ring_persistent_kernel.cu
    cuda/server_tables.cu cuda/signal_kernels.cu)
  target_compile_options(expertd_kernels PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;-lineinfo>")
  set_target_properties(expertd_kernels PROPERTIES CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(expertd_kernels PUBLIC CUDA::cudart_static)
endif()
