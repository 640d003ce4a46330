find_package(CLI11 REQUIRED)

# All that needs neither a daemon nor a device, which the tests link directly.
add_library(expertd_cli_core STATIC
  completion.cc common/json.cc rates.cc common/text.cc doctor/nics.cc
  bench/batches.cc bench/routing_log.cc bench/statistics.cc)
expertd_generate_protos(expertd_cli_core ROOT ${CMAKE_CURRENT_SOURCE_DIR} NAMES bench/report reports)
target_link_libraries(expertd_cli_core PUBLIC expertd_messages expertd_reference)

add_executable(expertctl
  common/admin_client.cc control.cc health.cc main.cc common/process.cc status.cc top.cc trace.cc why.cc
  events.cc find_daemon.cc serving.cc
  doctor/doctor.cc doctor/gpus.cc doctor/links.cc
  bench/bench.cc bench/empty.cc bench/gpu.cc bench/hosts.cc bench/input_set.cc bench/member.cc
  bench/network.cc bench/options.cc bench/plain_copy.cc bench/print.cc bench/private_daemon.cc
  bench/sampling.cc bench/team.cc bench/transfers.cc bench/worker.cc)
target_link_libraries(expertctl PRIVATE
  expertd_cli_core expertd_cxx expertd_kernels expertd_proto expertd_transport
  absl::random_random CLI11::CLI11)
if(EXPERTD_CUDA)
  target_link_libraries(expertctl PRIVATE CUDA::cudart_static)
endif()
install(TARGETS expertctl)
