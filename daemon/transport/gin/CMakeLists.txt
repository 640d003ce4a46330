if(NOT EXPERTD_CUDA)
  return()
endif()
# NVIDIA's wheels put NCCL beside the toolkit.
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /../../nccl/include OUTPUT_VARIABLE wheel_folders)
find_path(NCCL_INCLUDE_DIR nccl_device/gin.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${wheel_folders}
  DOC "The headers of the NCCL release that the transport gin will load")
if(NOT NCCL_INCLUDE_DIR)
  message(STATUS "Leaving out the transport gin: set NCCL_INCLUDE_DIR to the headers of NCCL")
  return()
endif()

add_library(expertd_nccl_headers INTERFACE)
# nvcc puts the toolkit, which may hold another release, before all system folders.
target_compile_options(expertd_nccl_headers INTERFACE
  $<$<COMPILE_LANGUAGE:CUDA>:-I${NCCL_INCLUDE_DIR}>)
target_include_directories(expertd_nccl_headers SYSTEM INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:${NCCL_INCLUDE_DIR}> ${CUDAToolkit_INCLUDE_DIRS})

# All but the persistent kernels, which take long to compile.
add_library(expertd_gin_network STATIC
  communicator.cc library.cc link_table.cc members.cc network.cc probe.cc settings.cc
  ${PROJECT_SOURCE_DIR}/kernels/cuda/gin_greeting_kernel.cu
  ${PROJECT_SOURCE_DIR}/kernels/cuda/gin_survey_kernel.cu)
target_link_libraries(expertd_gin_network PUBLIC
  expertd_nccl_headers expertd_nics)

add_library(expertd_gin STATIC gin.cc ${PROJECT_SOURCE_DIR}/kernels/cuda/gin_kernel.cu
  ${PROJECT_SOURCE_DIR}/kernels/cuda/low_latency_gin_kernel.cu)
target_link_libraries(expertd_gin PRIVATE expertd_gin_network)
target_compile_options(expertd_gin PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;-lineinfo>")
set_target_properties(expertd_gin expertd_gin_network PROPERTIES CUDA_RUNTIME_LIBRARY None)

target_link_libraries(expertd_transport PRIVATE expertd_gin)
target_compile_definitions(expertd_transport PRIVATE EXPERTD_GIN)
