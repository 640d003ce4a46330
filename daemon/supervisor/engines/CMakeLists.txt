add_library(expertd_engines STATIC
  checkpoint.cc children.cc adoption_sockets.cc engine_client.cc engine_handle.cc member.cc
  rank_memory.cc
  ../joining/join_plan.cc ../joining/memory_limit.cc ../joining/transport_choice.cc
  ../../common/link.cc ../../common/process.cc)
expertd_generate_protos(expertd_engines ROOT ${PROJECT_SOURCE_DIR} NAMES daemon/common/engine)
# Its users also link expertd_peer, whose objects go only into a program.
target_link_libraries(expertd_engines PUBLIC expertd_machines expertd_transport)
