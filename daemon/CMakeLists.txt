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
  board_page.cc log.cc
  supervisor/blame.cc supervisor/board_watch.cc supervisor/fd_tokens.cc supervisor/group_state.cc
  supervisor/heap.cc supervisor/secret.cc)
target_link_libraries(expertd_daemon_parts
  PUBLIC expertd_kernels expertd_messages PRIVATE spdlog::spdlog)

add_executable(expertd
  flags.cc init.cc link.cc main.cc probe.cc process.cc settings_file.cc
  engine/device.cc engine/engine.cc engine/job.cc engine/network.cc engine/record_copier.cc
  engine/region_table.cc engine/run.cc engine/work_queue.cc
  supervisor/admin_service.cc supervisor/children.cc supervisor/denial_server.cc
  supervisor/doors.cc supervisor/engine_client.cc supervisor/event_loop.cc supervisor/explain.cc
  supervisor/fd_front.cc supervisor/fd_request.cc supervisor/group.cc supervisor/group_meeting.cc
  supervisor/group_orders.cc supervisor/group_reports.cc supervisor/group_seats.cc
  supervisor/group_watch.cc supervisor/grpc_front.cc supervisor/join_plan.cc supervisor/ledger.cc
  supervisor/listener.cc supervisor/member.cc supervisor/member_engine.cc supervisor/registry.cc
  supervisor/registry_join.cc supervisor/rendezvous.cc supervisor/roll.cc supervisor/run.cc
  supervisor/transport_choice.cc supervisor/worker_service.cc)
expertd_generate_protos(expertd ROOT ${PROJECT_SOURCE_DIR} NAMES daemon/engine)
target_link_libraries(expertd PRIVATE
  expertd_admin expertd_daemon_parts expertd_peer expertd_transport ${GRPC_REFLECTION}
  expertd_proto CLI11::CLI11 tomlplusplus::tomlplusplus)
install(TARGETS expertd)
