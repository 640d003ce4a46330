add_library(expertd_machines STATIC
  actions.cc blame.cc board_watch.cc board_writer.cc epochs.cc explain.cc gossip.cc group_machine.cc
  group_state.cc meeting.cc partition.cc reports.cc succession.cc watchdog.cc)
target_link_libraries(expertd_machines PUBLIC expertd_daemon_parts)
