# What the transports share, and how NICs are found. gin's greeting is here as it needs no CUDA.
add_library(expertd_nics STATIC
  common/greeting.cc common/options.cc common/own_address.cc common/topology.cc
  gin/greeting.cc
  verbs/adapter.cc verbs/library.cc verbs/nccl_settings.cc verbs/ports.cc)
# The network libraries are loaded at run time, so only their headers are needed here.
target_include_directories(expertd_nics SYSTEM PUBLIC ${FABRIC_HEADERS} ${VERBS_HEADERS})
target_link_libraries(expertd_nics PUBLIC expertd_kernels ${CMAKE_DL_LIBS})

add_library(expertd_transport STATIC
  kinds.cc raw_bandwidth.cc
  fabric/endpoint.cc fabric/fabric.cc fabric/library.cc fabric/provider.cc fabric/transfers.cc
  proxy/links.cc proxy/proxy.cc proxy/proxy_thread.cc proxy/receiver.cc proxy/ring_reader.cc
  proxy/sender.cc proxy/waker.cc proxy/window_access.cc
  verbs/hailer.cc verbs/queue_pair.cc verbs/queues.cc verbs/registration.cc verbs/verbs.cc)
target_link_libraries(expertd_transport PUBLIC expertd_nics)
add_subdirectory(gin)
add_subdirectory(mlx5)
