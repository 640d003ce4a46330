find_package(CLI11 REQUIRED)
find_package(Protobuf REQUIRED)
find_package(spdlog REQUIRED)
find_package(tomlplusplus REQUIRED)
find_library(GRPC_REFLECTION grpc++_reflection HINTS ${GRPC_LIBRARY_DIRS} REQUIRED)

add_subdirectory(admin)
add_subdirectory(peer)
add_subdirectory(transport)

# The parts that have unit tests.
add_library(expertd_daemon_parts STATIC
  common/log_queue.cc common/setting_files.cc common/tcp_port.cc
  common/board_page.cc common/log.cc
  supervisor/machines/blame.cc supervisor/machines/board_watch.cc supervisor/rpc/fd_tokens.cc supervisor/machines/group_state.cc
  supervisor/engines/heap.cc common/secret.cc)
target_link_libraries(expertd_daemon_parts
  PUBLIC expertd_kernels expertd_messages PRIVATE spdlog::spdlog)

add_executable(expertd
  supervisor/library_logs.cc supervisor/handover/rehearsal.cc supervisor/handover/reload.cc
  supervisor/handover/state_file.cc
  flags.cc init.cc common/link.cc main.cc probe.cc common/process.cc settings_file.cc
  engine/device.cc engine/engine.cc engine/job.cc engine/network.cc engine/record_copier.cc
  engine/region_table.cc engine/run.cc engine/work_queue.cc
  supervisor/rpc/admin_service.cc supervisor/engines/children.cc supervisor/rpc/denial_server.cc
  supervisor/engines/doors.cc supervisor/engines/engine_client.cc supervisor/event_loop.cc supervisor/machines/explain.cc
  supervisor/rpc/fd_front.cc supervisor/rpc/fd_request.cc supervisor/group.cc supervisor/group_meeting.cc
  supervisor/group_orders.cc supervisor/group_reports.cc supervisor/group_seats.cc
  supervisor/group_watch.cc supervisor/rpc/grpc_front.cc supervisor/joining/join_plan.cc supervisor/engines/ledger.cc
  supervisor/rpc/listener.cc supervisor/engines/member.cc supervisor/engines/member_engine.cc supervisor/registry.cc
  supervisor/registry_join.cc supervisor/joining/rendezvous.cc supervisor/joining/roll.cc supervisor/run.cc
  supervisor/joining/transport_choice.cc supervisor/rpc/worker_service.cc)
expertd_generate_protos(expertd ROOT ${PROJECT_SOURCE_DIR} NAMES daemon/engine)
target_link_libraries(expertd PRIVATE
  expertd_admin expertd_daemon_parts expertd_peer expertd_transport ${GRPC_REFLECTION}
  expertd_proto CLI11::CLI11 tomlplusplus::tomlplusplus)
install(TARGETS expertd)
