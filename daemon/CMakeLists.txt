find_package(CLI11 REQUIRED)
find_package(spdlog REQUIRED)
find_package(tomlplusplus REQUIRED)

add_subdirectory(admin)
add_subdirectory(peer)
add_subdirectory(supervisor/engines)
add_subdirectory(supervisor/machines)
add_subdirectory(transport)

# The parts that have unit tests.
add_library(expertd_daemon_parts STATIC
  common/board_page.cc common/log.cc common/log_queue.cc common/secret.cc common/setting_files.cc
  common/tcp_port.cc supervisor/engines/heap.cc supervisor/callers/fd_tokens.cc)
target_link_libraries(expertd_daemon_parts
  PUBLIC expertd_kernels expertd_messages PRIVATE spdlog::spdlog)
add_library(expertd_engine_device STATIC engine/device.cc)
target_link_libraries(expertd_engine_device PUBLIC expertd_engines)

add_executable(expertd
  flags.cc init.cc main.cc probe.cc settings_file.cc
  supervisor/library_logs.cc supervisor/handover/rehearsal.cc supervisor/handover/reload.cc
  supervisor/handover/state_file.cc
  engine/engine.cc engine/job.cc engine/network.cc engine/record_copier.cc
  engine/region_table.cc engine/run.cc engine/work_queue.cc
  supervisor/event_loop.cc supervisor/registry.cc supervisor/registry_join.cc run_supervisor.cc
  supervisor/group/chronicle.cc supervisor/group/claims.cc supervisor/group/describe.cc
  supervisor/group/group.cc supervisor/group/pulse_watch.cc supervisor/group/local_ranks.cc
  supervisor/joining/rendezvous.cc supervisor/joining/pending_group.cc
  supervisor/rpc/admin_service.cc supervisor/rpc/connection_server.cc supervisor/rpc/fd_front.cc
  supervisor/rpc/fd_request.cc supervisor/rpc/grpc_front.cc supervisor/callers/listener.cc
  supervisor/rpc/worker_service.cc)
target_link_libraries(expertd PRIVATE
  expertd_admin expertd_engine_device expertd_engines expertd_peer expertd_transport
  gRPC::grpc++_reflection expertd_proto CLI11::CLI11 tomlplusplus::tomlplusplus)
if(TARGET absl::log_initialize)
  target_link_libraries(expertd PRIVATE absl::log_globals absl::log_initialize absl::log_sink_registry)
endif()
install(TARGETS expertd)
